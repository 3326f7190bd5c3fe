#include "dalle2/families/bucket_shapes.h"

#include <numeric>

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/buckets.h"

namespace dalle2 {
namespace {

absl::Status CheckSides(const Family& family, std::span<const Bucket> buckets) {
  const DataConfig& data = family.config().data();
  ASSIGN_OR_RETURN(int64_t multiple, family.SideMultiple());
  if (multiple == 0) {
    return BadInput("a ", family.name(),
                    " model takes inputs of one shape only, so it cannot train on data.buckets. Leave that out, or in "
                    "a recipe give it only to the stages that diffuse images.");
  }
  // An upsampler's small image must have whole pixels too.
  if (const int from_size = family.Traits().from_size; from_size > 0)
    multiple = std::lcm(multiple, data.image_size() / std::gcd(data.image_size(), from_size));
  for (const Bucket& bucket : buckets) {
    if (bucket.width % multiple == 0 && bucket.height % multiple == 0) continue;
    return BadInput("data.buckets has the size ", bucket.name(), ", and this model needs sides that are multiples of ",
                    multiple, ". ",
                    data.buckets().sizes().empty() ? absl::StrCat("Set data.buckets.side_multiple=", multiple, ".")
                                                   : "Change data.buckets.sizes.");
  }
  return absl::OkStatus();
}

// `batch` is of square images with this side.
TensorMap InBucket(TensorMap batch, int64_t side, const Bucket& bucket) {
  for (const char* key : {keys::kImage, keys::kLatent, keys::kLatentStd, keys::kLowresLatent}) {
    if (!batch.contains(key)) continue;
    const at::Tensor square = batch.at(key);
    const int64_t stride = side / square.size(3);
    batch[key] = square.new_zeros({square.size(0), square.size(1), bucket.height / stride, bucket.width / stride});
  }
  return batch;
}

}  // namespace

absl::Status CheckShortestSide(const DataConfig& data, int64_t pixels, std::string_view key) {
  ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(data));
  for (const Bucket& bucket : buckets) {
    if (std::min(bucket.width, bucket.height) >= pixels) continue;
    return BadInput("data.buckets has the size ", bucket.name(), ", and ", key, " needs sides of at least ", pixels,
                    " pixels. Lower that key, or leave the size out.");
  }
  return absl::OkStatus();
}

absl::Status FitTaskToBuckets(const Family& family, Task& task) {
  const DataConfig& data = family.config().data();
  ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(data));
  if (buckets.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckSides(family, buckets));
  const Bucket largest = std::ranges::max(buckets, {}, &Bucket::pixels);
  task.blank_batch = [square = std::move(task.blank_batch), side = data.image_size(), largest](int64_t samples) {
    return InBucket(square(samples), side, largest);
  };
  return absl::OkStatus();
}

}  // namespace dalle2
