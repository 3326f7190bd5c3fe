// WebDataset shards with ordered embeddings, split three ways. See docs/data.md.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/data/shard_list.h"
#include "dalle2/data/source.h"

namespace dalle2 {

// The rules of DataConfig that need no data.
absl::Status CheckDataConfig(const DataConfig& config, const SampleSpec& spec);

absl::StatusOr<std::unique_ptr<Dataset>> OpenWebDataset(const DataConfig& config, const SampleSpec& spec,
                                                        uint64_t seed);

}  // namespace dalle2
