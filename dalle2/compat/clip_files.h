// Pretrained CLIP models with a vision transformer, as OpenCLIP, transformers and OpenAI store them.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct StoredClip {
  ClipConfig config;
  int image_size = 224;
  TensorMap weights;   // fp32, under OpenCLIP's names.
  std::string merges;  // Of its tokenizer. Empty if it comes with none.
  Path weights_file;   // For messages.
};

// The model on the hub that a name such as ViT-L/14 stands for, or "".
std::string HubModelOf(std::string_view name);
std::vector<std::string> KnownClipNames();
// Of the model with such a name, before it is downloaded. It has no weights.
std::optional<StoredClip> SizesOfKnownClip(std::string_view name);

// Of the files that a model has, those that are read. None if they are not enough.
std::vector<std::string> ChooseClipFiles(const std::set<std::string>& names);

// A folder of OpenCLIP's or of transformers', or one of OpenAI's .pt files.
absl::StatusOr<StoredClip> ReadClip(const Path& path);
// The same for a folder, without its weights and its tokenizer.
absl::StatusOr<StoredClip> ReadClipConfig(const Path& path);

}  // namespace dalle2
