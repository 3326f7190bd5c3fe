#include "dalle2/data/rows/embed_record.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"

namespace dalle2 {

absl::StatusOr<EmbedRecord> ReadEmbedRecord(const Url& folder, const Storage& storage) {
  const Url url = folder / kEmbedRecordName;
  EmbedRecord record;
  // Many servers refuse a name that they do not have.
  if (!storage.Size(url).value_or(std::nullopt)) return record;
  ASSIGN_OR_RETURN(const std::string text, storage.Read(url, 0, 1 << 20));
  RETURN_IF_ERROR(ParseText(text, url.Shown(), record));
  if (record.format() > kEmbedFormat) return BadInput(url, " has format ", record.format(), ". Use a newer dalle2.");
  return record;
}

absl::Status AddMakersOf(const Url& folder, const Storage& storage, std::vector<FrozenModel>& frozen) {
  ASSIGN_OR_RETURN(const EmbedRecord record, ReadEmbedRecord(folder, storage));
  frozen.insert(frozen.end(), record.frozen().begin(), record.frozen().end());
  return absl::OkStatus();
}

}  // namespace dalle2
