#include "dalle2/data/folder/folder_metadata.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/data/folder/metadata_table.h"
#include "dalle2/data/metadata_files.h"
#include "dalle2/data/selection.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

constexpr int64_t kHeaderBytes = 64 << 10;
constexpr int64_t kImagesInPart = 256;

// PNG and WebP may have their EXIF after the pixels.
bool MayEndInExif(std::string_view format) { return format == "png" || format == "webp"; }

bool HasExifChunk(std::string_view bytes) {
  return absl::StrContains(bytes, "eXIf") || absl::StrContains(bytes, "EXIF") ||
         absl::StrContains(bytes, "Raw profile type exif");
}

}  // namespace

absl::StatusOr<FolderMetadata> FolderMetadata::Open(const Url& root, const FolderIndex& index,
                                                    const DataContext& context) {
  FolderMetadata metadata(root, context);
  for (const FolderScan::Watched& watched : index.watched()) {
    const std::string path(index.Text(watched.path));
    const bool is_folder = path.empty() || path.ends_with('/');
    RETURN_IF_ERROR(is_folder ? metadata.AddJsonFilesOf(path) : metadata.AddTable(path));
  }
  return metadata;
}

absl::StatusOr<SampleMetadata> FolderMetadata::SizeOf(const Url& root, const std::string& path,
                                                      const DataContext& context) {
  SampleMetadata size;
  RETURN_IF_ERROR(FolderMetadata(root, context).ReadSize(path, /*upright=*/true, context.storage, size));
  return size;
}

absl::Status FolderMetadata::AddJsonFilesOf(const std::string& folder) {
  const auto visit = [&](std::string_view name, bool is_folder) {
    if (!is_folder && absl::EndsWithIgnoreCase(name, ".json")) json_files_.insert(PathKey(absl::StrCat(folder, name)));
    return true;
  };
  const Url url = root_ / folder;
  if (url.is_local()) return VisitFolder(url.text(), visit);
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, context_->storage.List(url));
  for (const FolderEntry& entry : entries) visit(entry.name, entry.is_folder);
  return absl::OkStatus();
}

absl::Status FolderMetadata::AddTable(const std::string& path) {
  const Path folder = Path(path).parent_path();
  const std::string_view zero("\0", 1);
  return ReadMetadataFields(root_ / path, *context_, [&](std::string_view file, const SampleMetadata& metadata) {
    std::string& row = rows_[PathKey((folder / file).lexically_normal().string())];
    for (const auto& [name, value] : metadata.fields) {
      absl::StrAppend(&row, absl::StrReplaceAll(name, {{zero, " "}}), zero, absl::StrReplaceAll(value, {{zero, " "}}),
                      zero);
    }
  });
}

// A server that refuses a file may have lost our credentials, which says nothing about the file.
absl::StatusOr<std::string> FolderMetadata::ReadOrEmpty(const Url& url, int64_t offset, int64_t most,
                                                        const Storage& storage) const {
  absl::StatusOr<std::string> bytes = storage.Read(url, offset, most);
  return root_.is_local() && absl::IsInvalidArgument(bytes.status()) ? "" : bytes;
}

absl::StatusOr<SampleMetadata> FolderMetadata::ReadFields(const std::string& path, const Storage& storage) const {
  SampleMetadata metadata;
  if (const auto row = rows_.find(PathKey(path)); row != rows_.end()) {
    const std::vector<std::string_view> words = absl::StrSplit(row->second, '\0');
    for (size_t i = 0; i + 1 < words.size(); i += 2) metadata.fields.emplace_back(words[i], words[i + 1]);
  }
  // a.json, or else a.jpg.json.
  const std::string stem = path.substr(0, path.rfind('.'));
  for (const std::string& json : {stem + ".json", stem + ".JSON", path + ".json", path + ".JSON"}) {
    if (!json_files_.contains(PathKey(json))) continue;
    ASSIGN_OR_RETURN(const std::string bytes, ReadOrEmpty(root_ / json, 0, kLargestJsonFile, storage));
    AddJsonFile(bytes, (root_ / path).Shown(), *context_, metadata);
    break;
  }
  return metadata;
}

absl::Status FolderMetadata::ReadSize(const std::string& path, bool upright, const Storage& storage,
                                      SampleMetadata& metadata) const {
  const Url url = root_ / path;
  ASSIGN_OR_RETURN(const std::string start, ReadOrEmpty(url, 0, kHeaderBytes, storage));
  metadata.ReadSize(start);
  const std::string_view format = ImageFormatOf(start);
  if (std::ssize(start) < kHeaderBytes || format.empty()) return absl::OkStatus();
  // A TIFF's header may be anywhere, and a JPEG's may follow a large thumbnail.
  bool needs_all = metadata.width == 0 || format == "tiff";
  if (upright && metadata.width != metadata.height && MayEndInExif(format)) {
    ASSIGN_OR_RETURN(const std::optional<int64_t> size, storage.Size(url));
    const int64_t offset = std::max<int64_t>(size.value_or(0) - kHeaderBytes, 0);
    ASSIGN_OR_RETURN(const std::string end, ReadOrEmpty(url, offset, kHeaderBytes, storage));
    needs_all = HasExifChunk(end);
  }
  if (!needs_all) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string all, ReadOrEmpty(url, 0, kLargestPicture, storage));
  metadata.ReadSize(all);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<bool>> SelectImages(const DataConfig::Source& source, const Url& root,
                                               const FolderIndex& index, const DataContext& context) {
  std::vector<int64_t> sizes;
  for (int64_t left = std::ssize(index.pictures()); left > 0; left -= kImagesInPart)
    sizes.push_back(std::min(left, kImagesInPart));
  absl::StatusOr<FolderMetadata> folder;
  const auto open = [&](const Storage& /*storage*/) {
    folder = FolderMetadata::Open(root, index, context);
    return folder.status();
  };
  const auto read = [&](int64_t part, const Storage& storage, const MetadataSource::Visit& visit) -> absl::Status {
    const SampleFilter& filter = context.filter;
    for (const FolderScan::Picture& image : index.pictures().subspan(part * kImagesInPart, sizes[part])) {
      const std::string path = index.PathOf(image.folder, image.name);
      ASSIGN_OR_RETURN(SampleMetadata metadata, folder->ReadFields(path, storage));
      if (filter.needs_size() && filter.PassesFields(metadata))
        RETURN_IF_ERROR(folder->ReadSize(path, filter.Has(FilterTest::Kind::kAspectRatio), storage, metadata));
      visit(metadata, [&] { return (root / path).Shown(); });
    }
    return absl::OkStatus();
  };
  const MetadataSource images = {
      .config = source, .holder = "a metadata table or a .json beside the image", .prepare = open, .read = read};
  ASSIGN_OR_RETURN(const auto parts, SelectSamples(images, sizes, FilterScope::kFieldsAndSize, context));
  std::vector<bool> passes;
  for (const std::vector<bool>& part : parts) passes.insert(passes.end(), part.begin(), part.end());
  return passes;
}

}  // namespace dalle2
