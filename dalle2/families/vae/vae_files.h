// Pretrained VAEs, as OpenAI and taming-transformers store them.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct StoredVae {
  VaeConfig config;
  TensorMap weights;  // Under our names. There may be more than it needs.
};

// The shapes say the config. The names start with enc. and dec.
absl::StatusOr<StoredVae> OpenAiVaeOf(const TensorMap& weights);
// A folder with encoder.pkl and decoder.pkl.
absl::StatusOr<StoredVae> ReadOpenAiVae(const Path& folder);

// From the .yaml that goes with a .ckpt.
absl::StatusOr<VaeConfig> ReadVqganYaml(const Path& path);

// The name that dalle-pytorch's state_dict has for one of the VAE's parameters.
std::string PythonVaeName(const VaeConfig& config, const std::string& name);

}  // namespace dalle2
