// Latents and T5's encodings that `embed` stored in rows, joined by key with the samples of any layout. A row is read
// only when its sample is decoded, so the shuffle and the order of the samples are those of the data alone.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

using OpenLayoutFn =
    std::function<absl::StatusOr<std::unique_ptr<Layout>>(const DataConfig::Source& source, const SampleSpec& spec)>;

// Opens the source with `open`. If it names such folders, `open` is told nothing of them, and its records get
// `read_large_rows`.
absl::StatusOr<std::unique_ptr<Layout>> OpenWithLargeRows(DataConfig::Source source, SampleSpec spec,
                                                          const DataContext& context, const OpenLayoutFn& open);

// The keys of the data section that decide which pixels a VAE sees. It is an error if those cannot be stored.
absl::StatusOr<DataConfig> SettingsOfLatents(const DataConfig& config);

}  // namespace dalle2
