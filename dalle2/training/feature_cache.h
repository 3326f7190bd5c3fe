// The features of real images, by the images' content. A cache that is lost or damaged only costs time.
#pragma once

#include <functional>

#include "absl/container/flat_hash_map.h"
#include "dalle2/base/torch.h"
#include "dalle2/io/file.h"

namespace dalle2 {

class FeatureCache {
 public:
  using Describe = std::function<TensorMap(const at::Tensor& pictures)>;

  explicit FeatureCache(Path file);

  // On the host, with a `key` for each image. It calls `describe` for those that it lacks.
  TensorMap Features(const at::Tensor& pictures, const Describe& describe);
  // Whether it has had to, since the last Keep.
  bool missed() const { return missed_; }

  // Replaces its contents by results of Features.
  void Keep(TensorMap rows);
  void Write() const;

 private:
  Path file_;
  TensorMap rows_;
  absl::flat_hash_map<uint64_t, int64_t> places_;
  bool missed_ = false;
};

}  // namespace dalle2
