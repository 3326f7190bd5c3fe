// From a record to a row of a batch, whose keys are in batch.h.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/data/buckets.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// FillRow fits each image to `size`.
TensorMap EmptyBatch(int64_t samples, const ReadPlan& plan, const Bucket& size);

// What went into a row.
struct SampleFacts {
  std::string key;
  std::string caption;
  bool caption_cut = false;  // To the context's length.
  int width = 0;
  int height = 0;
  std::string_view format;
  SampleMetadata metadata;  // If the plan asks for it.
};

// Gives nothing, and notes why, if the sample has to be skipped. With a seed it applies the config's augmentation.
absl::StatusOr<std::optional<SampleFacts>> FillRow(const Record& record, const ReadPlan& plan,
                                                   const DataContext& context, std::optional<uint64_t> seed,
                                                   const TensorMap& batch, int64_t row);

// Notes why the image of `record` could not be opened or decoded.
std::nullopt_t SkipPicture(const Record& record, const absl::Status& fault, const DataContext& context);

}  // namespace dalle2
