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

struct TarRequest {
  std::function<bool(std::string_view key)> wanted = [](std::string_view) { return true; };
  int64_t position = 0;
  // If all of the tar's bytes are read, this gets their digest.
  std::function<void(uint64_t digest)> take_digest = [](uint64_t) {};
  // With false, it also gives the samples that data.filter drops, and reads no image for its size.
  bool filtered = true;
};

// Gives the samples whose keys are wanted, from the position on. A damaged tar ends after its last whole sample.
// `files` and `context` must outlive the result.
absl::StatusOr<std::unique_ptr<ShardReader>> ReadTar(const TarFiles& files, const ReadPlan& plan,
                                                     const DataContext& context, TarRequest request);

}  // namespace dalle2
