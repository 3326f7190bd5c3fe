#include "dalle2/data/rows/keyed_rows.h"

#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/file_names.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

// clip-retrieval's paths start with the --input_dataset that it was given, and the images may have moved since. This is
// the shortest start of a path without which it names a file in `images`. Nothing if there is none.
absl::StatusOr<std::optional<std::string>> PrefixOf(const std::string& path, const Url& images,
                                                    const Storage& storage) {
  size_t start = 0;
  do {
    if (path[start] != '/' && path[start] != '.') {
      ASSIGN_OR_RETURN(const bool exists, storage.Has(images / path.substr(start)));
      if (exists) return path.substr(0, start);
    }
    start = path.find('/', start) + 1;
  } while (start > 0);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ReadKeys(const Url& metadata, const Url& embeddings, int64_t rows,
                                                  const Storage& storage) {
  ASSIGN_OR_RETURN(const ParquetFile file, ParquetFile::Open(metadata, storage));
  const std::optional<ParquetFile::Column> column = file.FindText({"image_path", "key"});
  if (!column || file.rows() != rows) {
    return BadInput(metadata, " must have an image_path for each of the ", rows, " rows of ", embeddings,
                    ". Write them again.");
  }
  ParquetColumn reader(file, *column);
  std::vector<std::string> keys(rows);
  for (int64_t row = 0; row < rows; ++row) {
    ASSIGN_OR_RETURN(std::vector<std::string> cell, reader.Read(row));
    if (!cell.empty()) keys[row] = std::move(cell[0]);
  }
  return keys;
}

absl::StatusOr<std::shared_ptr<const KeyedRows>> KeyedRows::Open(const std::string& typed, int64_t& length,
                                                                 const DataContext& context, const Url& images) {
  const Url url = Url::Parse(typed).value_or(Url());
  if (url.empty() || length == 0 || !url.can_list()) return nullptr;
  const Url root = url.name() == "img_emb" ? url.parent() : url;
  ASSIGN_OR_RETURN(const auto metadata,
                   NumberedFilesIfAny(root / "metadata", ".parquet", "metadata_", context.storage));
  ASSIGN_OR_RETURN(const auto embeddings, NumberedFilesIfAny(root / "img_emb", ".npy", "img_emb_", context.storage));
  if (metadata.empty() || embeddings.empty()) return nullptr;
  std::shared_ptr<KeyedRows> rows(new KeyedRows(context));
  ASSIGN_OR_RETURN(rows->stored_, StoredEmbeddings::Open(root, context.storage));
  const auto check = [&](const Url& file, const std::vector<int64_t>& shape) {
    if (length == SampleSpec::kAsStored) length = shape.back();
    if (shape.size() == 2 && shape[1] == length) return absl::OkStatus();
    return BadInput(file, " has shape ", FormatShape(shape), ", and each row must be (", length,
                    ",). Set the model's image_embed_dim to the length of the embeddings.");
  };
  RETURN_IF_ERROR(rows->AddAll(embeddings, metadata, images, check));
  return rows;
}

absl::StatusOr<std::shared_ptr<const KeyedRows>> KeyedRows::OpenOwn(StoredEmbeddings stored, const std::string& kind,
                                                                    const DataContext& context) {
  const Url root = stored.folder;
  ASSIGN_OR_RETURN(const auto metadata,
                   NumberedFilesIfAny(root / "metadata", ".parquet", "metadata_", context.storage));
  ASSIGN_OR_RETURN(const auto embeddings, NumberedFilesIfAny(root / kind, ".npy", kind + "_", context.storage));
  if (embeddings.empty()) return BadInput(root / kind, " has no files. ", kFinishEmbed, ".");
  std::shared_ptr<KeyedRows> rows(new KeyedRows(context));
  rows->stored_ = std::move(stored);
  const auto check = [&](const Url& file, const std::vector<int64_t>& shape) {
    const bool fits = shape.size() > 1 &&
                      (rows->files_.empty() || std::ranges::equal(std::span(shape).subspan(1), rows->row_shape()));
    if (fits) return absl::OkStatus();
    return BadInput(file, " has shape ", FormatShape(shape),
                    ", which does not go with its folder. Delete it, and run `dalle2 embed` again.");
  };
  RETURN_IF_ERROR(rows->AddAll(embeddings, metadata, {}, check));
  return rows;
}

absl::Status KeyedRows::AddAll(const FilesByNumber& embeddings, const FilesByNumber& metadata, const Url& images,
                               const CheckShape& check) {
  stored_.is_keyed = true;
  RETURN_IF_ERROR(stored_.CheckFinished(embeddings, context_));
  std::map<int64_t, std::optional<uint64_t>> split_ids;
  if (stored_.IdentifiesShards(context_)) {
    for (const EmbedRecord::Part& part : stored_.record.parts()) split_ids[std::stoll(part.number())] = part.split_id();
  }
  // `embed` writes paths within the folder.
  if (stored_.record.has_format()) path_prefix_ = "";
  for (const auto& [number, file] : embeddings) {
    if (!metadata.contains(number)) {
      return BadInput(stored_.folder / "metadata", " has no file with the number of ", file,
                      ". Add it, or remove that one.");
    }
    RETURN_IF_ERROR(Add(file, metadata.at(number), images, check));
    split_ids_.push_back(split_ids[number]);
  }
  RETURN_IF_ERROR(CheckPrefix(images));
  std::ranges::sort(places_, {}, &Place::key);
  return absl::OkStatus();
}

// Images under two prefixes, such as train/ and val/, may have the same names.
absl::Status KeyedRows::CheckPrefix(const Url& images) const {
  const std::string prefix = path_prefix_.value_or("");
  if (prefix.empty() || Path(prefix).parent_path().filename() == images.name()) return absl::OkStatus();
  if (other_path_.empty()) {
    context_.NoteUnread(
        absl::StrCat("the paths in ", stored_.folder, " start with ", prefix, ", which is taken to be ", images));
    return absl::OkStatus();
  }
  return BadInput("the paths in ", stored_.folder, " lead into several folders, such as ", prefix, " and that of ",
                  other_path_, ". Set data.url to the folder that the embeddings were made of.");
}

absl::Status KeyedRows::Add(const Url& embeddings, const Url& metadata, const Url& images, const CheckShape& check) {
  ASSIGN_OR_RETURN(NpyRows rows, NpyRows::Open(embeddings, context_.storage));
  RETURN_IF_ERROR(check(embeddings, rows.shape()));
  ASSIGN_OR_RETURN(const std::vector<std::string> keys,
                   ReadKeys(metadata, embeddings, rows.shape()[0], context_.storage));
  constexpr uint32_t kPathsToTry = 16;
  for (uint32_t row = 0; row < rows.whole_rows(); ++row) {
    if (!images.empty() && !path_prefix_ && row < kPathsToTry) {
      ASSIGN_OR_RETURN(path_prefix_, PrefixOf(keys[row], images, context_.storage));
    }
    std::string_view key = keys[row];
    if (!absl::ConsumePrefix(&key, path_prefix_.value_or(""))) other_path_ = key;
    places_.push_back({Hash(0, key), static_cast<uint32_t>(files_.size()), row});
  }
  urls_.push_back(embeddings);
  files_.push_back(std::move(rows));
  return absl::OkStatus();
}

absl::StatusOr<bool> KeyedRows::Join(Record& record, std::optional<uint64_t> split_id) const {
  ASSIGN_OR_RETURN(record.image_embed, RowOf(record, split_id, "data.image_embeddings_url"));
  return !record.image_embed.empty();
}

absl::StatusOr<std::vector<float>> KeyedRows::RowOf(const Record& record, std::optional<uint64_t> split_id,
                                                    std::string_view key) const {
  const auto with_key = std::ranges::equal_range(places_, Hash(0, ToUtf8(ToCodePoints(record.key))), {}, &Place::key);
  std::vector<Place> found(with_key.begin(), with_key.end());
  // Shards that were packed anew may have the same samples under other numbers.
  const bool trusts_key = found.size() == 1 && context_.config.trust_embeddings();
  if (split_id && !trusts_key)
    std::erase_if(found, [&](const Place& place) { return split_ids_[place.file].value_or(*split_id) != *split_id; });
  if (found.size() != 1) {
    context_.Skip(record, "missing embeddings", absl::StrCat(found.size(), " rows of ", key, " have its key"));
    return std::vector<float>();
  }
  return files_[found[0].file].Read(found[0].row);
}

absl::StatusOr<std::shared_ptr<const KeyedRows>> OpenOnlyKeyedRows(const DataConfig::Source& source,
                                                                   std::string_view what, const Url& images,
                                                                   const DataContext& context, ReadPlan& plan) {
  ASSIGN_OR_RETURN(auto embeddings,
                   KeyedRows::Open(source.image_embeddings_url(), plan.image_embed_dim, context, images));
  if ((embeddings == nullptr && !source.image_embeddings_url().empty()) || !source.text_embeddings_url().empty() ||
      !source.metadata_url().empty()) {
    return BadInput(
        "data.url is ", what,
        ". The only stored embeddings that go with it are those of `dalle2 embed "
        "--layout=rows`, as data.image_embeddings_url, or T5's as data.text_embeddings_url. Clear the other URLs.");
  }
  if (embeddings == nullptr) RETURN_IF_ERROR(plan.ComputeImageEmbeds());
  RETURN_IF_ERROR(plan.ComputeText());
  return embeddings;
}

}  // namespace dalle2
