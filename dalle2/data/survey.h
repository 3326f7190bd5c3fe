// What `inspect` finds out about a data set.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/metadata_survey.h"

namespace dalle2 {

struct Survey {
  MetadataSurvey metadata;  // Of all samples that can be used. The rest is of those that also pass the filter.
  int64_t samples = 0;
  int64_t captioned = 0;
  int64_t captions_cut = 0;  // To the tokenizer's context.
  std::map<std::string, int64_t> by_split;
  std::map<std::string, int64_t> formats;
  std::map<int, int64_t> shorter_sides;  // Images of each.
  // With data.buckets: the images that are nearest to each, and the sums of the shares of their areas that this bucket
  // crops, and that a square would.
  std::vector<int64_t> by_bucket;
  double cropped_by_buckets = 0;
  double cropped_by_square = 0;
  double seconds = 0;
};

// Reads and decodes every sample once, as training would. The collection's log then has what was skipped.
// So that it sees what `filter` drops, the collection must have been opened with no filter, and with its metadata.
absl::StatusOr<Survey> SurveyData(const Collection& collection, const DataConfig::Filter& filter, int threads);

// Writes the first `count` samples as N.png, N.txt and, if they have an image embedding, N.npy. With data.buckets,
// each has the size of its nearest bucket.
absl::Status DumpSamples(const Collection& collection, const Path& folder, int64_t count, uint64_t seed);

}  // namespace dalle2
