// The file in which `embed` says which models made the embeddings beside it, and of which data. See docs/encoders.md.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

inline constexpr std::string_view kEmbedRecordName = "dalle2_embed.textproto";
inline constexpr int kEmbedFormat = 2;
// Only a folder of latents, or of T5's encodings in rows, has this one. Older programs go on reading all others.
inline constexpr int kFormatOfLargeRows = 3;

inline constexpr std::string_view kFinishEmbed = "`dalle2 embed` has not finished this folder. Run it again";

// An empty one if the folder has none.
absl::StatusOr<EmbedRecord> ReadEmbedRecord(const Url& folder, const Storage& storage);

// A part's digest is known only once a rank has read the part, so it is in a file of its own. 0 if there is none.
absl::StatusOr<uint64_t> ReadDigest(const Url& folder, const EmbedRecord::Part& part, const Storage& storage);
absl::Status WriteDigest(const Path& folder, const EmbedRecord::Part& part, uint64_t digest);

// [1, or 2 with the mirror image; the mean and the deviation; channels; the places of the largest latent]
absl::StatusOr<std::vector<int64_t>> RowShapeOfLatents(const EmbedRecord::Latents& latents);

// Where a folder's parts began when the record's `source` was first embedded.
std::vector<double> CutsOf(const EmbedRecord& record, int source);

// A folder of embeddings that a layout uses.
struct StoredEmbeddings {
  static absl::StatusOr<StoredEmbeddings> Open(const Url& folder, const Storage& storage);

  // Whether the record's split_ids are those that this context gives the shards.
  bool IdentifiesShards(const DataContext& context) const;
  // An error if `embed` made them of other data than `layout` now has at `location`.
  absl::Status CheckMadeOf(const Layout& layout, const std::string& location, const DataContext& context) const;
  // Reports each part for which `embed` has yet to write a file. `numbers` are those of the files that are there.
  absl::Status CheckFinished(const std::map<int64_t, Url>& numbers, const DataContext& context) const;

  Url folder;
  EmbedRecord record;
  bool is_keyed = false;  // Samples find their rows by key, and not in a file for each shard.
};

std::vector<FrozenModel> MakersOf(const std::vector<StoredEmbeddings>& stored);

}  // namespace dalle2
