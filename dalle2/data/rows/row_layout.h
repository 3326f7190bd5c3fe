// clip-retrieval's folders of embeddings: img_emb/, text_emb/ and metadata/, whose rows match. A shard is a range of
// rows, and only those are read.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

absl::StatusOr<std::unique_ptr<Layout>> OpenRowLayout(const DataConfig::Source& source, const SampleSpec& wanted,
                                                      const DataContext& context);

}  // namespace dalle2
