// `convert import` and `convert export` for DALL-E 1 and the VAEs. Their files say their own config.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/tasks/chain.h"

namespace dalle2 {

struct DalleImport {
  Path from;
  Path yaml;  // Of a VQGAN.
  std::vector<std::string> overrides;
  Path out;
};

// Whether it is DALLE-pytorch's, or taming-transformers'.
bool IsDalleFile(const TorchFile& file);

// A VAE becomes a run. A DALL-E becomes a recipe with the stages `vae` and `dalle`.
absl::Status ImportDalleFile(const DalleImport& request, const TorchFile& file);
// `from` is the folder of encoder.pkl and decoder.pkl, or one of them.
absl::Status ImportOpenAiVae(const DalleImport& request);

// The chain's DALL-E with its VAE, or else its VAE alone: a checkpoint of Python's (.pt), or a state_dict
// (.safetensors).
absl::Status ExportDalle(const Chain& chain, const Path& out, bool averaged);

}  // namespace dalle2
