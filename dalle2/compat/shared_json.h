// The sections that the JSON configs of DALLE2-pytorch's prior and decoder have in common.
#pragma once

#include "dalle2/compat/json_section.h"

namespace dalle2 {

// Each takes the section that holds it.
void TranslateClip(JsonSection& model, Config& config);
void TranslateSplits(JsonSection& data);
void TranslateTracker(JsonSection& root, Config& config);

// Of the `train` section.
void TranslateOptimizer(JsonSection& train, size_t stage, Config& config);

}  // namespace dalle2
