// A pretrained DINOv2, for the metric fd_dinov2 and for REPA.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/file.h"
#include "dalle2/metrics/dinov2.h"

namespace dalle2 {

class FrozenDinov2 {
 public:
  // `name` is the value of the config's `key`. Of `encoder`, only the settings for the hub count.
  static absl::StatusOr<std::shared_ptr<const FrozenDinov2>> Load(std::string_view key, const std::string& name,
                                                                  const EncoderConfig& encoder);
  // Only downloads it, if it is on the hub. Returns where it is.
  static absl::StatusOr<Path> Fetch(std::string_view key, const std::string& name, const EncoderConfig& encoder);
  // Of encoder.dinov2, without its weights or a network: from its name if that is one of Meta's, or else from its
  // folder or the cache.
  static absl::StatusOr<Dinov2Shape> ShapeOf(EncoderConfig encoder);
  // An error says which key of the repa section to set.
  static absl::Status CheckFits(const Dinov2Shape& shape, const RepaConfig& repa);

  const Dinov2Shape& shape() const { return shape_; }
  const FrozenModel& identity() const { return identity_; }

  // It moves to the device when it is first used.
  const Dinov2& On(at::Device device) const;

  // keys::kPatchFeatures of these images, which DINOv2 sees at about `size` pixels squared in their own proportions.
  at::Tensor PatchFeatures(const at::Tensor& images, int64_t size, at::ScalarType precision) const;

 private:
  explicit FrozenDinov2(const Dinov2Shape& shape) : shape_(shape), network_(std::make_unique<Dinov2>(shape)) {}

  Dinov2Shape shape_;
  std::unique_ptr<Dinov2> network_;
  FrozenModel identity_;
};

}  // namespace dalle2
