// What the trainer sees of data. The samples of step k depend on the config alone: not on the number of ranks or
// threads, and not on where the run was interrupted.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/data/skip_log.h"
#include "dalle2/data/split.h"

namespace dalle2 {

struct Batch {
  // This rank's share, on the host. batch.h says what it holds.
  TensorMap tensors;
  // The position after this batch, of the lanes that this rank reads. The ranks' lanes together are the whole cursor.
  DataCursor cursor;
  // What was read and skipped for this share. The sum over the ranks does not depend on their number.
  SkipCount skips;
  // With data.buckets: the sum of the shares of their areas that its images lose to the bucket's shape, and how many of
  // its images are repeats in place of one that did not fit.
  double cropped = 0;
  int64_t repeats = 0;
};

// An endless sequence of full batches.
class Source {
 public:
  virtual ~Source() = default;
  virtual absl::StatusOr<Batch> Next() = 0;
};

struct Reading {
  Split split = Split::kTrain;
  int64_t global_batch = 1;
  // The places in each global batch that this rank reads, in ascending order. Empty: all of them.
  std::vector<int64_t> slots;
  int threads = 1;
  // Training reads in the seed's order and augments. Otherwise the order is fixed and images are not augmented.
  bool training = true;
  // With data.buckets, training batches have the buckets' shapes. Other batches are square, unless this is set.
  bool in_buckets = false;
  // If not 0, the first `exactly` samples are all different, at the price that every rank reads all their bytes.
  int64_t exactly = 0;
  // If not 0, only the batches that hold this many samples will be taken, and little more than those is read.
  int64_t samples = 0;
  // Next() asks this while it waits, and gives absl::CancelledError if it says so.
  std::function<bool(double seconds_waited)> give_up;
  // The contents of the data may have changed since the cursor was saved, so a lane may find less than it had.
  bool amended = false;
  // Where to start: the batches consumed so far, and the cursor after the last of them.
  int64_t batches_done = 0;
  DataCursor cursor;
  // If the batch size has changed: the first n batches held `sample_offset` + n * global_batch samples.
  int64_t sample_offset = 0;
};

class Dataset {
 public:
  struct Count {
    int64_t samples;
    bool estimated;
  };

  virtual ~Dataset() = default;

  // Looks for every fault that can be found without reading all of the data. One rank's call is enough.
  virtual absl::Status CheckFiles() const = 0;
  // The same, and that each source has a sample to train on.
  virtual absl::Status Check() const = 0;

  // Compares the data with what it was when a checkpoint was saved, and describes each change. It then leaves the
  // present identity in `identity`, which is empty for a new run. A source with no location there is not compared. One
  // whose order cannot go on after a change loses its order_batch. It may read small data through, so one rank calls
  // it.
  virtual absl::StatusOr<std::vector<std::string>> Identify(DataIdentity& identity) const = 0;
  // Whether the training shards are those that `cursor` was saved on. Older checkpoints know no more of their data.
  virtual bool HasShardsOf(const DataCursor& cursor) const = 0;
  // The rule by which the data was split when `cursor` was saved, if the cursor shows that. It does if shards were only
  // added at the end. An empty rule means that the splits need none.
  virtual std::optional<DataConfig::SplitRule> SplitRuleOf(const DataCursor& cursor) const = 0;
  // All ranks pass the identity on before they count or open the data. Without it, tars are taken to be uncounted.
  virtual void UseIdentity(const DataIdentity& identity) = 0;
  // What the user should know about the order of training samples, and about reading these slots of each batch.
  virtual std::vector<std::string> DescribeOrder(int64_t global_batch, const std::vector<int64_t>& slots) const = 0;

  // The usable samples of a split, or `limit` if there are more. A large data set's count is an estimate.
  virtual absl::StatusOr<Count> CountSamples(Split split, int64_t limit) const = 0;

  // The source must not outlive the data set.
  virtual absl::StatusOr<std::unique_ptr<Source>> Open(const Reading& reading) const = 0;

  // An error if these are more skipped samples than data.max_skipped_share allows.
  virtual absl::Status CheckSkipped(const SkipCount& count) const = 0;
  // What this process has skipped so far and why, or "".
  virtual std::string SkippedSummary() const = 0;
};

}  // namespace dalle2
