// What data.filter does when data is opened: it checks that the data has the filter's fields, and where the metadata
// can be read apart from the images, it finds all samples that pass. Such a layout is then counted and shuffled as if
// it had no others. Rank 0 does the reading, and the other ranks find the result in its catalog.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// A source's metadata, in parts that can be read side by side.
struct MetadataSource {
  // Takes a sample's metadata, and something that gives the sample's name for a message.
  using Visit = std::function<void(const SampleMetadata&, const std::function<std::string()>& name)>;

  DataConfig::Source config;
  std::string holder;  // Where the fields would be, such as "the tars' .json members".
  // Numeric fields that there are, beside those that `read` gives.
  std::vector<std::string> other_fields = {};
  // Runs once before the parts are read, and only if they are.
  std::function<absl::Status(const Storage&)> prepare = [](const Storage&) { return absl::OkStatus(); };
  // Visits each sample of a part in order. It reads through that storage, which keeps nothing for the other ranks.
  std::function<absl::Status(int64_t part, const Storage&, const Visit&)> read;
};

enum class FilterScope : uint8_t { kFields, kFieldsAndSize };

// Whether each sample of each part passes. The parts have `sizes` samples.
absl::StatusOr<std::vector<std::vector<bool>>> SelectSamples(const MetadataSource& source,
                                                             const std::vector<int64_t>& sizes, FilterScope scope,
                                                             const DataContext& context);

// Only the check of the fields, for data that is tested as it is read. It reads parts until it has seen each field.
absl::Status CheckFieldsExist(const MetadataSource& source, int64_t parts, const DataContext& context);

// A shard's id includes this, so that a resume notices if edited metadata lets other samples pass.
uint64_t HashOfSelection(const std::vector<bool>& passes);

}  // namespace dalle2
