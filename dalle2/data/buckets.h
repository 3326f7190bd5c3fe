// The image sizes of data.buckets, and which of them an image is nearest to. loader/bucket_order.h says how steps and
// samples get their buckets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/data.pb.h"

namespace dalle2 {

// A size in pixels.
struct Bucket {
  int width = 0;
  int height = 0;

  double aspect_ratio() const { return static_cast<double>(width) / height; }
  int64_t pixels() const { return int64_t{width} * height; }
  // "640x384"
  std::string name() const;
};

// The size of images that are in no bucket.
inline Bucket SquareOf(const DataConfig& config) { return {config.image_size(), config.image_size()}; }

// From tall to wide, and none without data.buckets. An error names the key.
absl::StatusOr<std::vector<Bucket>> BucketsOf(const DataConfig& config);

// The share of its area that an image of one aspect ratio loses when it is cropped to another.
inline double CroppedShare(double aspect_ratio, double other) {
  return 1 - std::min(aspect_ratio, other) / std::max(aspect_ratio, other);
}

// The index of the bucket that crops least. A stored latent has the size of its image's nearest bucket, and the loader
// gives it to no other.
int NearestBucket(std::span<const Bucket> buckets, double aspect_ratio);

}  // namespace dalle2
