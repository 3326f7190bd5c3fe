// The first U-Net of a DALLE2-pytorch decoder, from that project's files to a checkpoint's tensors and back.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

struct ImportedDecoder {
  int64_t step = 0;
  TensorMap state;  // weights/, ema/, adam_m/, adam_v/ and trainer/updates. They may be views of the file.
  std::vector<std::string> notes;
};

// Takes what DecoderTrainer.save wrote, or a Decoder's bare state_dict. `shapes` are our U-Net's parameters, and
// `resolved` has its defaults written out. `alpha_bar` is the noise schedule, which must be the file's too.
absl::StatusOr<ImportedDecoder> ImportDecoder(const TorchFile& file, const Config& resolved,
                                              const std::map<std::string, std::vector<int64_t>>& shapes,
                                              const std::vector<double>& alpha_bar);

// A state_dict that Python's Decoder loads with strict=True.
// Adds a line to `notes` for each thing that Python will do differently.
TensorMap ExportDecoder(const DecoderConfig& resolved, const TensorMap& weights, const std::vector<double>& alpha_bar,
                        std::vector<std::string>& notes);

}  // namespace dalle2
