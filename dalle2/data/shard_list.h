// Finds a data set's shards, and the embedding files that go with them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// What the model needs with each picture. A width of 0 means that it needs none.
struct SampleSpec {
  int channels = 3;
  int64_t image_embed_dim = 0;
  int64_t text_embed_dim = 0;
};

struct Shard {
  Path tar;
  int64_t bytes = 0;
  // Names the shard wherever the data set is moved.
  uint64_t id = 0;
  // Empty if not needed, or if the embeddings are in the tar.
  Path image_embeddings;
  Path text_embeddings;
};

// Expands {00..12} and {a,b}. An open range, {07..}, counts up to the largest number among the files that exist.
absl::StatusOr<std::vector<std::string>> ExpandBraces(const std::string& pattern);

absl::StatusOr<std::vector<Shard>> ListShards(const DataConfig& config, const SampleSpec& spec);

}  // namespace dalle2
