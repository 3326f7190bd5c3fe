#include "dalle2/testing/shard_set.h"

#include "absl/strings/str_format.h"
#include "dalle2/base/logging.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"

namespace dalle2 {

ShardSet::ShardSet(int shards, int rows) : root_(NewFolder()), rows_(rows) {
  CHECK_LE(shards * rows, kEmbedDim);
  for (int shard = 0; shard < shards; ++shard) {
    Put(tar(shard), EncodeTar(MembersOf(shard)));
    Put(npy(shard), EncodeNpy(std::vector<int64_t>{rows, kEmbedDim}, EmbeddingsOf(shard)));
  }
}

Path ShardSet::tar(int shard) const { return data() / absl::StrFormat("%05d.tar", shard); }
Path ShardSet::npy(int shard) const { return embeddings() / absl::StrFormat("img_emb_%05d.npy", shard); }

Members ShardSet::MembersOf(int shard) const {
  Members members;
  for (int row = 0; row < rows_; ++row) {
    const int sample = shard * rows_ + row;
    Image image = {24, 20, 3, {}};
    for (int pixel = 0; pixel < 24 * 20; ++pixel) {
      for (const int level : {sample % 6, sample / 6 % 6, sample / 36}) image.pixels.push_back(20 + 40 * level);
    }
    const std::string key = absl::StrFormat("%05d%04d", shard, row);
    members.emplace_back(key + ".jpg", EncodeJpeg(image, 95));
    members.emplace_back(key + ".txt", absl::StrFormat("picture %d", sample));
  }
  return members;
}

std::vector<float> ShardSet::EmbeddingsOf(int shard) const {
  std::vector<float> values(rows_ * kEmbedDim);
  for (int row = 0; row < rows_; ++row) values[row * kEmbedDim + shard * rows_ + row] = 1;
  return values;
}

int ShardSet::SampleOf(const uint8_t* rgb) { return rgb[0] / 40 + 6 * (rgb[1] / 40) + 36 * (rgb[2] / 40); }

std::vector<int64_t> RangeOfRank(int64_t global_batch, int rank, int ranks) {
  std::vector<int64_t> slots;
  for (int64_t slot = rank * global_batch / ranks; slot < (rank + 1) * global_batch / ranks; ++slot)
    slots.push_back(slot);
  return slots;
}

}  // namespace dalle2
