// Small data sets in which a wrong pair shows: sample i is the flat colour i, and has the one-hot embedding i.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "dalle2/io/file.h"

namespace dalle2 {

using Members = std::vector<std::pair<std::string, std::string>>;

// Writes data/0000N.tar and emb/img_emb_0000N.npy into a new folder.
class ShardSet {
 public:
  static constexpr int64_t kEmbedDim = 216;  // Also the most samples.

  ShardSet(int shards, int rows);

  Path data() const { return root_ / "data"; }
  Path embeddings() const { return root_ / "emb"; }
  Path tar(int shard) const;
  Path npy(int shard) const;

  // What was written, to be changed and written again.
  Members MembersOf(int shard) const;
  std::vector<float> EmbeddingsOf(int shard) const;

  // The sample whose colour this is.
  static int SampleOf(const uint8_t* rgb);

 private:
  Path root_;
  int rows_;
};

// The slots of a batch that a rank reads, if each reads one range.
std::vector<int64_t> RangeOfRank(int64_t global_batch, int rank, int ranks);

}  // namespace dalle2
