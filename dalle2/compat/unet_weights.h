// What the files of DALLE2-pytorch's Decoder and of imagen-pytorch have in common: a list of U-Nets, one for each
// stage.
#pragma once

#include "dalle2/compat/python_weights.h"

namespace dalle2 {

// How many U-Nets the file holds.
int64_t CountUnets(const TorchFile& file);

// Where a file keeps the U-Net of this stage, from 0. `unused` are the parameters that only Python's U-Net has.
PythonNames UnetNames(int64_t stage, Shapes unused);

// That U-Net's part of a state_dict, with zeros for the unused parameters.
TensorMap UnetStateDict(const PythonNames& names, const TensorMap& weights);

// The place of each U-Net in the file's cascade. imagen-pytorch's NullUnet takes a place and has no weights.
std::vector<int64_t> UnetPlaces(const TorchFile& file);

}  // namespace dalle2
