// How steps and samples get their aspect buckets, with no communication between ranks.
//
//   1. When a run begins, CountBuckets finds each bucket's share of the data. Checkpoints keep the counts.
//   2. BucketSchedule gives each step one bucket, so that even a few steps have about those shares.
//   3. A lane that opens a window therefore knows how many slots of each bucket the window will fill. DealWindow sorts
//      the window by aspect ratio and cuts it into runs of those lengths.
//
// No sample waits for a later window. So lanes read, end their epochs and resume just as they do without buckets. The
// price is that a sample at the end of a run may get the bucket next to its nearest. A stored latent cannot
// change its bucket, so there another sample is repeated in its place.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/buckets.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// Width over height, by the image's header. It is 1 if that cannot be read.
absl::StatusOr<double> AspectRatioOf(const Record& record);
absl::StatusOr<std::vector<double>> AspectRatiosOf(std::span<const Record> records);

// How many of about `images` images, from all over the split, are nearest to each bucket.
absl::StatusOr<std::vector<int64_t>> CountBuckets(const Layout& layout, std::span<const Bucket> buckets,
                                                  Split split = Split::kTrain, int64_t images = 8192);

class BucketSchedule {
 public:
  explicit BucketSchedule(uint64_t seed) : seed_(seed) {}

  // `counts` is from CountBuckets.
  void AddSource(double weight, std::span<const int64_t> counts);

  // Of all steps.
  double ShareOf(int bucket) const;
  int BucketOf(int64_t batch) const;
  // The source of a slot in that bucket, for a `draw` in [0, 1). A source fills more of the slots of the shapes that it
  // has more of, and its weight holds over all steps.
  int SourceOf(int bucket, double draw) const;

 private:
  uint64_t seed_;
  double total_weight_ = 0;
  std::vector<double> of_bucket_;               // The sum of each row of the next.
  std::vector<std::vector<double>> by_source_;  // [bucket][source]: the weight, times the source's share of the bucket.
};

struct DealtSample {
  size_t index;  // In the window.
  bool is_repeat = false;
  bool fits = true;  // Within max_extra_crop.
};

// Gives bucket b `slots[b]` samples, in the window's order. The slots must add up to the window's size. A sample that
// its bucket crops by over `max_extra_crop` more than its nearest would is replaced by one that fits, if there is one
// that has not been repeated yet. If `max_extra_crop` is 0, as few samples as possible leave their nearest buckets.
std::vector<std::vector<DealtSample>> DealWindow(std::span<const double> aspect_ratios, std::span<const Bucket> buckets,
                                                 std::span<const int64_t> slots, double max_extra_crop);

}  // namespace dalle2
