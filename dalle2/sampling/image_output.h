// Where drawn images go: a folder of N.png, a .png with a grid, or a .npy.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/sampling/generation_inputs.h"

namespace dalle2 {

class ImageOutput {
 public:
  // Finds a wrong path before the drawing, and not after it. `request` must outlive the result.
  static absl::StatusOr<ImageOutput> Open(const Path& path, const GenerationRequest& request);

  bool is_array() const { return extension_ == ".npy"; }

  absl::Status Add(int64_t first, const at::Tensor& pictures);
  absl::Status Finish() const;

 private:
  ImageOutput(Path path, std::string extension, const GenerationRequest& request)
      : path_(std::move(path)), extension_(std::move(extension)), request_(&request) {}

  std::string PromptOf(int64_t picture) const;
  std::map<std::string, std::string> Notes(int64_t first, int64_t count) const;

  Path path_;
  std::string extension_;  // Empty for a folder.
  const GenerationRequest* request_;
  int64_t count_ = 0;
  Tensors kept_;
};

}  // namespace dalle2
