#include "dalle2/data/tar/shard_list.h"

#include <set>

#include "dalle2/base/status.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/rows/embed_record.h"

namespace dalle2 {
namespace {

using FilesByNumber = std::map<int64_t, Url>;

// For a place that cannot be listed, the names are taken to be the usual ones.
std::optional<Url> UsualFile(const Url& folder, std::string_view prefix, const TarFiles& files,
                             const DataContext& context) {
  const std::optional<NumberedName> name = context.NumberIn(files.tar.url.name());
  if (!name) return std::nullopt;
  return folder / NumberedName{std::string(prefix), 0, name->width, ".npy"}.With(name->number);
}

absl::StatusOr<FilesByNumber> UsualFiles(const Url& folder, std::string_view prefix, const std::vector<TarFiles>& tars,
                                         const DataContext& context) {
  std::vector<Url> urls;
  for (const TarFiles& files : tars) {
    if (const std::optional<Url> url = UsualFile(folder, prefix, files, context)) urls.push_back(*url);
  }
  ASSIGN_OR_RETURN(const auto infos, context.storage.StatAll(urls));
  FilesByNumber found;
  for (size_t i = 0; i < urls.size(); ++i) {
    if (infos[i]) found[SplitNumber(urls[i].name())->number] = urls[i];
  }
  return found;
}

// A bucket may allow reading and not listing.
bool RefusesListing(const Url& folder, const Storage& storage) {
  return !folder.can_list() || (!folder.is_local() && absl::IsInvalidArgument(storage.List(folder).status()));
}

absl::StatusOr<FilesByNumber> FilesBesideTars(std::string_view prefix, const std::vector<TarFiles>& tars,
                                              const DataContext& context) {
  if (tars[0].tar.url.scheme() == Url::Scheme::kPipe) return FilesByNumber();
  const Url folder = tars[0].tar.url.parent();
  if (!RefusesListing(folder, context.storage))
    return NumberedFiles(folder, ".npy", prefix, /*only_usual=*/true, context.storage);
  const std::optional<Url> first = UsualFile(folder, prefix, tars[0], context);
  ASSIGN_OR_RETURN(const bool exists, first ? context.storage.Has(*first) : false);
  return exists ? UsualFiles(folder, prefix, tars, context) : FilesByNumber();
}

absl::StatusOr<FilesByNumber> FilesInFolder(const std::string& typed, std::string_view prefix,
                                            const std::vector<TarFiles>& tars, const DataContext& context) {
  ASSIGN_OR_RETURN(const Url folder, Url::Parse(typed));
  if (folder.scheme() == Url::Scheme::kPipe)
    return BadInput("a command has no folder. Give a path, s3://, hf:// or http(s)://.");
  if (RefusesListing(folder, context.storage)) return UsualFiles(folder, prefix, tars, context);
  if (folder.name() == "text_emb") {
    ASSIGN_OR_RETURN(const FilesByNumber metadata,
                     NumberedFilesIfAny(folder.parent() / "metadata", ".parquet", "metadata_", context.storage));
    if (!metadata.empty()) {
      return BadInput(folder,
                      " is clip-retrieval's, whose rows are not in the order of the shards' keys. Write such files "
                      "with `dalle2 embed --layout=ordered`.");
    }
  }
  return NumberedFiles(folder, ".npy", prefix, /*only_usual=*/false, context.storage);
}

}  // namespace

absl::StatusOr<bool> AttachEmbeddings(const std::string& typed, bool text, const DataContext& context,
                                      std::vector<TarFiles>& tars) {
  const std::string_view key = text ? "data.text_embeddings_url" : "data.image_embeddings_url";
  const std::string_view prefix = text ? "text_emb_" : "img_emb_";
  const absl::StatusOr<FilesByNumber> files =
      typed.empty() ? FilesBesideTars(prefix, tars, context) : FilesInFolder(typed, prefix, tars, context);
  RETURN_IF_ERROR(At(typed.empty() ? "data.url" : key, files.status()));
  if (files->empty()) {
    if (typed.empty()) return false;
    return BadInput(key, ": ", WithoutCredentials(typed), " holds no .npy file whose name ends in a shard's number.");
  }
  const Url& model = files->begin()->second;
  ASSIGN_OR_RETURN(const EmbedRecord record, ReadEmbedRecord(model.parent(), context.storage));
  std::vector<TarFiles> kept;
  std::map<int64_t, uint64_t> owners;
  for (TarFiles& shard : tars) {
    const std::optional<NumberedName> name = context.NumberIn(shard.tar.url.name());
    if (!name || owners.emplace(name->number, shard.tar.split_id).first->second != shard.tar.split_id) {
      return BadInput(shard.tar.url, " needs a number of its own at the end of its name, to pair it with a file in ",
                      model.parent(), ".");
    }
    if (const auto file = files->find(name->number); file != files->end()) {
      (text ? shard.text_embeddings : shard.image_embeddings) = file->second;
      shard.rows_are_ours = record.has_format();
      kept.push_back(std::move(shard));
      continue;
    }
    const std::string fault = absl::StrCat(model.parent() / SplitNumber(model.name())->With(name->number),
                                           " is missing (", shard.tar.url, " needs it)");
    RETURN_IF_ERROR(ReportMissing(fault, record.has_format() ? kFinishEmbed : "Add it", context));
  }
  if (kept.empty()) return BadInput("no shard of data.url has a file in ", model.parent(), ". Check ", key, ".");
  tars = std::move(kept);
  return true;
}

}  // namespace dalle2
