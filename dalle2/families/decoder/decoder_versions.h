// What has changed in DALLE2-pytorch's decoder from version to version. The model knows only named options, and this
// file ties them to version numbers.
#pragma once

#include <string>
#include <vector>

#include "dalle2/families/python_format.h"

namespace dalle2 {

// The versions that brought those changes which the export must know too.
inline constexpr Version kPixelShuffle = {0, 21, 0};
inline constexpr Version kBlurProb = {0, 23, 5};

Versions DecoderVersions();

// See PythonFormat::AddOldDefaults and PythonFormat::AdaptTo.
void AddDecoderDefaults(const Version& version, Json& json);
void AdaptDecoder(const Version& version, Config& config, std::vector<std::string>& notes);

// Where that version's files keep the U-Net at this place of the cascade.
PythonNames DecoderNames(const Version& version, const ModelLayout& layout, int64_t place);

}  // namespace dalle2
