// Folders of tiny pretrained models, whose weights are functions of their names. Each `variant` has other weights.
#pragma once

#include <string>

#include "dalle2/io/file.h"

namespace dalle2 {

// An AutoencoderKL with a config that diffusers wrote: "sd" has 4 channels for each 2 pixels, and "flux" 5 for each 4.
Path TinyAutoencoderKl(const std::string& config = "sd", const std::string& variant = "");

// Its features have length 8, and its patches 14 pixels.
Path TinyPatchDinov2();

}  // namespace dalle2
