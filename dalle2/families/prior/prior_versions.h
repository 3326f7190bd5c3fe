// What has changed in DALLE2-pytorch's prior from version to version. The model knows only named options, and this
// file ties them to version numbers.
#pragma once

#include <string>
#include <vector>

#include "dalle2/families/python_format.h"

namespace dalle2 {

// The versions that brought those changes which the export must know too.
inline constexpr Version kLearnedPadding = {0, 23, 0};
inline constexpr Version kNormIn = {0, 23, 2};
inline constexpr Version kSelfCond = {1, 6, 1};
inline constexpr Version kLearnedNulls = {1, 9, 0};

Versions PriorVersions();

// See PythonFormat::AdaptTo.
void AdaptPrior(const Version& version, Config& config, std::vector<std::string>& notes);

// Where that version's files keep the network.
PythonNames PriorNames(const Version& version, const ModelLayout& layout);

// The rotary frequencies, which Python stores with each layer.
std::string RotaryName(int layer);

}  // namespace dalle2
