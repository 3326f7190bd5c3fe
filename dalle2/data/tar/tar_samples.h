// One WebDataset tar as a stream of samples, each joined with its embeddings.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/data/tar/shard_list.h"
#include "dalle2/io/formats/npy.h"

namespace dalle2 {

// Opens a tar's embedding files and checks their shapes. A file that is not needed, or is cut inside its header, stays
// empty.
struct TarEmbeddings {
  static absl::StatusOr<TarEmbeddings> Open(const TarFiles& files, const ReadPlan& plan, const Storage& storage);

  std::optional<NpyRows> image;
  std::optional<NpyRows> text;
};

// The row of a sample in its tar's embedding files: the last `width` digits of its key.
std::optional<int64_t> RowOfKey(std::string_view key, int width);

// Gives the samples whose keys are `wanted`, from `position` on. A damaged tar ends after its last whole sample.
// `files` and `context` must outlive the result.
absl::StatusOr<std::unique_ptr<ShardReader>> ReadTar(const TarFiles& files, const ReadPlan& plan,
                                                     const DataContext& context,
                                                     std::function<bool(std::string_view key)> wanted,
                                                     int64_t position);

}  // namespace dalle2
