// WebDataset shards, with embeddings inside them or in ordered files.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

absl::StatusOr<std::unique_ptr<Layout>> OpenTarLayout(const DataConfig::Source& source, const SampleSpec& wanted,
                                                      const DataContext& context);

}  // namespace dalle2
