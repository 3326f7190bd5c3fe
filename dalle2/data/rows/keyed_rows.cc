#include "dalle2/data/rows/keyed_rows.h"

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {

absl::StatusOr<std::shared_ptr<const KeyedRows>> KeyedRows::Open(const std::string& typed, int64_t& length,
                                                                 const DataContext& context) {
  const Url url = Url::Parse(typed).value_or(Url());
  if (url.empty() || length == 0 || (!url.is_local() && url.scheme() != Url::Scheme::kS3)) return nullptr;
  const Url root = url.name() == "img_emb" ? url.parent() : url;
  const auto metadata = NumberedFiles(root / "metadata", ".parquet", "metadata_", false, context.storage);
  const auto embeddings = NumberedFiles(root / "img_emb", ".npy", "img_emb_", false, context.storage);
  for (const absl::Status& status : {metadata.status(), embeddings.status()}) {
    if (absl::IsUnavailable(status)) return status;
  }
  if (!metadata.ok() || !embeddings.ok() || metadata->empty() || embeddings->empty()) return nullptr;
  std::shared_ptr<KeyedRows> rows(new KeyedRows(context));
  for (const auto& [number, file] : *embeddings) {
    if (!metadata->contains(number))
      return BadInput(root / "metadata", " has no file with the number of ", file, ". Add it, or remove that one.");
    RETURN_IF_ERROR(rows->Add(file, metadata->at(number), length));
  }
  std::ranges::sort(rows->places_, {}, &Place::key);
  RETURN_IF_ERROR(AddMakersOf(root, context.storage, rows->frozen_));
  return rows;
}

absl::Status KeyedRows::Add(const Url& embeddings, const Url& metadata, int64_t& length) {
  ASSIGN_OR_RETURN(NpyRows rows, NpyRows::Open(embeddings, context_.storage));
  if (length == SampleSpec::kAsStored) length = rows.shape().back();
  if (rows.shape().size() != 2 || rows.shape()[1] != length) {
    return BadInput(embeddings, " has shape ", FormatShape(rows.shape()), ", and each row must be (", length,
                    ",). Set the model's image_embed_dim to the length of the embeddings.");
  }
  ASSIGN_OR_RETURN(ParquetText keys, ParquetText::Open(metadata, context_.storage, {"image_path", "key"}));
  if (!keys.has_column() || keys.rows() != rows.shape()[0])
    return BadInput(metadata, " must have an image_path for each of the ", rows.shape()[0], " rows of ", embeddings,
                    ". Write them again.");
  ASSIGN_OR_RETURN(const std::vector<std::string> names, keys.Read(0, rows.whole_rows()));
  for (uint32_t row = 0; row < names.size(); ++row)
    places_.push_back({Hash(0, names[row]), static_cast<uint32_t>(files_.size()), row});
  files_.push_back(std::move(rows));
  return absl::OkStatus();
}

absl::StatusOr<bool> KeyedRows::Join(Record& record) const {
  const auto found = std::ranges::equal_range(places_, Hash(0, ToUtf8(ToCodePoints(record.key))), {}, &Place::key);
  if (found.size() != 1) {
    context_.Skip(record, "missing embeddings",
                  absl::StrCat(found.size(), " rows of data.image_embeddings_url have its key"));
    return false;
  }
  ASSIGN_OR_RETURN(record.image_embed, files_[found[0].file].Read(found[0].row));
  return true;
}

}  // namespace dalle2
