#include "dalle2/data/tar/packing.h"

#include <array>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/scan.h"
#include "dalle2/data/shard_files.h"
#include "dalle2/data/transform.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/text/encoding.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

using Members = std::vector<std::pair<std::string, std::string>>;

constexpr int64_t kShardBytes = 512 << 20;

absl::StatusOr<std::pair<std::string, std::string>> PictureMember(const Record& record, int side,
                                                                  const DataConfig& config) {
  ASSIGN_OR_RETURN(const EncodedImage image, EncodedImage::Open(record.picture, config.max_pixels()));
  const bool shrinks = side > 0 && std::min(image.width(), image.height()) > side;
  // One that is kept as it is must decode too.
  ASSIGN_OR_RETURN(const Image small, ShrinkPicture(image, shrinks ? side : 1));
  return shrinks ? std::pair(std::string("jpg"), EncodeJpeg(small, 95))
                 : std::pair(std::string(image.format()), record.picture);
}

// By extension. None if the sample is skipped.
absl::StatusOr<Members> MembersOf(const Record& record, const Packing& packing, const DataContext& context) {
  if (record.load) {
    ASSIGN_OR_RETURN(const std::optional<Record> loaded, record.load());
    return loaded ? MembersOf(*loaded, packing, context) : Members();
  }
  absl::StatusOr<std::pair<std::string, std::string>> picture =
      PictureMember(record, packing.shorter_side, context.config);
  if (!picture.ok()) {
    SkipPicture(record, picture.status(), context);
    return Members();
  }
  Members members = {*std::move(picture)};
  nlohmann::json about = {{"source", record.key}};
  for (const auto& [name, number] : record.metadata.NumbersToCopy()) about.emplace(name, number);
  if (record.caption) {
    // A .txt in a shard is one caption, so several go into a list.
    const std::vector<std::string_view> lines = SplitLines(*record.caption);
    if (lines.size() > 1 && ChooseCaption(record, context.config.captions(), std::nullopt) == lines[0]) {
      about["caption"] = lines;
    } else {
      members.emplace_back("txt", absl::StrJoin(lines, "\n"));
    }
  }
  members.emplace_back("json", about.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  if (!record.image_embed.empty())
    members.emplace_back("npy", EncodeNpy(std::array{std::ssize(record.image_embed)}, record.image_embed));
  return members;
}

Path PathOfShard(const Packing& packing, int64_t shard) { return packing.folder / absl::StrFormat("%05d.tar", shard); }

class ShardWriter {
 public:
  explicit ShardWriter(const Packing& packing) : packing_(packing) {}

  absl::Status Add(Members sample) {
    if (sample.empty()) return absl::OkStatus();
    for (auto& [extension, contents] : sample) {
      bytes_ += std::ssize(contents);
      members_.emplace_back(absl::StrFormat("%05d%04d.%s", shard_, row_, extension), std::move(contents));
    }
    ++row_;
    ++samples_;
    return row_ == packing_.shard_samples || bytes_ >= kShardBytes ? Flush() : absl::OkStatus();
  }

  absl::Status Flush() {
    if (row_ == 0) return absl::OkStatus();
    row_ = bytes_ = 0;
    return WriteFileAtomically(PathOfShard(packing_, shard_++), EncodeTar(std::exchange(members_, {})));
  }

  int64_t samples() const { return samples_; }

 private:
  const Packing& packing_;
  Members members_;
  int64_t shard_ = 0;
  int64_t row_ = 0;
  int64_t bytes_ = 0;
  int64_t samples_ = 0;
};

}  // namespace

absl::StatusOr<int64_t> PackShards(const Collection& collection, const Packing& packing) {
  const Path marker = packing.folder / kUnfinishedName;
  RETURN_IF_ERROR(WriteFileAtomically(marker, "`dalle2 convert shards` has not finished this folder. Run it again.\n"));
  for (int64_t shard = 0; Exists(PathOfShard(packing, shard)); ++shard)
    RETURN_IF_ERROR(RemoveTree(PathOfShard(packing, shard)));
  ShardWriter writer(packing);
  for (const std::unique_ptr<Layout>& layout : collection.layouts) {
    if (!layout->read_plan().reads_pictures())
      return BadInput("data.url holds embeddings and no images, so there is nothing to pack.");
    for (const Shard& shard : layout->Parts({})) {
      RETURN_IF_ERROR(
          ScanRecords(*layout, shard, 16 * packing.threads, [&](const std::vector<Record>& records) -> absl::Status {
            std::vector<Members> samples(records.size());
            RETURN_IF_ERROR(ForEachInParallel(std::ssize(records), packing.threads, [&](int64_t i) -> absl::Status {
              UseOneComputeThread();
          ASSIGN_OR_RETURN(samples[i], MembersOf(records[i], packing, *collection.context));
              return absl::OkStatus();
            }));
            for (Members& sample : samples) RETURN_IF_ERROR(writer.Add(std::move(sample)));
            return absl::OkStatus();
          }));
    }
  }
  RETURN_IF_ERROR(writer.Flush());
  RETURN_IF_ERROR(RemoveTree(marker));
  return writer.samples();
}

}  // namespace dalle2
