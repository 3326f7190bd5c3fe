// clip-retrieval's image embeddings, or what `embed` stored in the same way, for the samples that they were made of.
// Their rows are in no useful order, so they are found by the keys in the metadata, at 16 bytes of memory a row.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/io/formats/npy.h"

namespace dalle2 {

class KeyedRows {
 public:
  // `typed` is such a folder, or the img_emb/ in it. The result is null if it is anything else. A length of
  // SampleSpec::kAsStored becomes that of the rows. If the keys are paths, `images` is the folder that they lead into.
  static absl::StatusOr<std::shared_ptr<const KeyedRows>> Open(const std::string& typed, int64_t& length,
                                                               const DataContext& context, const Url& images = {});
  // The files KIND/KIND_N.npy that `embed` wrote, whose rows may have any one shape.
  static absl::StatusOr<std::shared_ptr<const KeyedRows>> OpenOwn(StoredEmbeddings stored, const std::string& kind,
                                                                  const DataContext& context);

  // Gives `record` its image embedding. Returns false, and notes why, if its key has none of its own. Shards may share
  // keys, so the row must also be of the shard with this `split_id`, if `embed` has recorded that.
  absl::StatusOr<bool> Join(Record& record, std::optional<uint64_t> split_id = std::nullopt) const;
  // That row itself, or an empty one. `key` is the config's, for the note.
  absl::StatusOr<std::vector<float>> RowOf(const Record& record, std::optional<uint64_t> split_id,
                                           std::string_view key) const;

  std::vector<int64_t> row_shape() const { return {files_[0].shape().begin() + 1, files_[0].shape().end()}; }
  const StoredEmbeddings& stored() const { return stored_; }
  const std::vector<Url>& files() const { return urls_; }

 private:
  struct Place {
    uint64_t key;
    uint32_t file;
    uint32_t row;
  };

  explicit KeyedRows(const DataContext& context) : context_(context) {}
  using FilesByNumber = std::map<int64_t, Url>;
  using CheckShape = std::function<absl::Status(const Url& file, const std::vector<int64_t>& shape)>;

  absl::Status AddAll(const FilesByNumber& embeddings, const FilesByNumber& metadata, const Url& images,
                      const CheckShape& check);
  absl::Status Add(const Url& embeddings, const Url& metadata, const Url& images, const CheckShape& check);
  absl::Status CheckPrefix(const Url& images) const;

  const DataContext& context_;
  StoredEmbeddings stored_;
  std::vector<Url> urls_;
  std::vector<NpyRows> files_;
  std::vector<std::optional<uint64_t>> split_ids_;  // Of each file's shard, if `embed` has recorded it.
  std::optional<std::string> path_prefix_;          // What the paths have before the folder's own.
  std::string other_path_;                          // One that does not start with that.
  std::vector<Place> places_;                       // By key.
};

// The image_path of each row of a metadata file, which must have `rows` rows, as `embeddings` has.
absl::StatusOr<std::vector<std::string>> ReadKeys(const Url& metadata, const Url& embeddings, int64_t rows,
                                                  const Storage& storage);

// For a layout that can store embeddings in no other way, and that messages call `what`. It resolves `plan`.
absl::StatusOr<std::shared_ptr<const KeyedRows>> OpenOnlyKeyedRows(const DataConfig::Source& source,
                                                                   std::string_view what, const Url& images,
                                                                   const DataContext& context, ReadPlan& plan);

}  // namespace dalle2
