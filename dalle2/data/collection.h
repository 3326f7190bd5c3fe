// The sources that a config names, each opened in the layout that it is found to have. See docs/data.md.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// data.url and its companions, or data.sources.
std::vector<DataConfig::Source> SourcesOf(const DataConfig& config);

// Clears the URLs of embeddings in all sources.
void ForgetStoredEmbeddings(DataConfig& config);

// The rules of DataConfig that need no data.
absl::Status CheckDataConfig(const DataConfig& config, const SampleSpec& spec);

struct Collection {
  // Servers are not asked what `catalog` already knows.
  static absl::StatusOr<Collection> Open(const DataConfig& config, const SampleSpec& spec,
                                         std::shared_ptr<Catalog> catalog = std::make_shared<Catalog>());

  absl::Status Check() const;

  std::unique_ptr<const DataContext> context;
  std::vector<std::unique_ptr<Layout>> layouts;
  std::vector<double> weights;
};

}  // namespace dalle2
