#include "dalle2/data/folder/folder_index.h"

#include <malloc.h>
#include <sys/mman.h>

#include <array>
#include <bit>
#include <span>

#include "absl/strings/str_format.h"
#include "crc32c/crc32c.h"
#include "dalle2/base/environment.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr uint64_t kFormat = Hash(3, "dalle2 folder index");

struct Header {
  uint64_t format;
  uint64_t checksum;  // Of all that follows it.
  uint64_t fingerprint;
  uint64_t pictures;
  uint64_t watched;
  uint64_t unmatched;
  uint64_t undecodable;
  uint64_t unread;
  uint64_t text;
};

template <typename T>
std::string_view BytesOf(std::span<const T> items) {
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

template <typename T>
void TakeSpan(const char*& at, uint64_t count, std::span<const T>& items) {
  items = {reinterpret_cast<const T*>(at), count};
  at += items.size_bytes();
}

Path IndexPath(const Url& root, const DataConfig& config) {
  const Environment environment = CurrentEnvironment();
  Path folder = config.index_dir();
  if (folder.empty()) folder = Path(CacheHome(environment)) / "dalle2/indexes";
  std::error_code error;
  uint64_t key = Hash(config.order_version(), std::filesystem::canonical(root.text(), error).string());
  for (const std::string& setting :
       {config.captions().column(), config.captions().extension(), config.captions().encoding()})
    key = Hash(key, setting);
  return folder / absl::StrFormat("%016x.index", key);
}

}  // namespace

FolderIndex::FolderIndex(FolderScan scan) {
  const auto owned = std::make_shared<const FolderScan>(std::move(scan));
  memory_ = owned;
  pictures_ = owned->pictures;
  watched_ = owned->watched;
  unmatched_ = owned->unmatched;
  undecodable_ = owned->undecodable;
  unread_ = owned->unread;
  text_ = owned->text;
  for (const FolderScan::Picture& picture : pictures_)
    fingerprint_ = Hash(fingerprint_, std::bit_cast<uint64_t>(picture.place));
}

absl::Status FolderIndex::Write(const Path& path) const {
  Header header = {kFormat,
                   0,
                   fingerprint_,
                   pictures_.size(),
                   watched_.size(),
                   unmatched_.size(),
                   undecodable_.size(),
                   unread_.size(),
                   text_.size()};
  const std::array parts = {BytesOf(std::span<const Header>(&header, 1)),
                            BytesOf(pictures_),
                            BytesOf(watched_),
                            BytesOf(unmatched_),
                            BytesOf(undecodable_),
                            BytesOf(unread_),
                            BytesOf(text_)};
  uint32_t checksum = 0;
  for (const std::string_view part :
       {parts[0].substr(offsetof(Header, fingerprint)), parts[1], parts[2], parts[3], parts[4], parts[5], parts[6]}) {
    checksum = crc32c::Extend(checksum, reinterpret_cast<const uint8_t*>(part.data()), part.size());
  }
  header.checksum = checksum;
  const Path partial = path.string() + ".partial";
  ASSIGN_OR_RETURN(File file, File::Create(partial));
  for (const std::string_view part : parts) RETURN_IF_ERROR(file.Write(part));
  return RenameDurably(partial, path);
}

std::optional<FolderIndex> FolderIndex::Map(const Path& path) {
  const absl::StatusOr<File> file = File::OpenToRead(path);
  const size_t size = file.ok() ? file->Size().value_or(0) : 0;
  if (size < sizeof(Header)) return std::nullopt;
  void* memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, file->descriptor(), 0);
  if (memory == MAP_FAILED) return std::nullopt;
  FolderIndex index;
  index.memory_ = std::shared_ptr<void>(memory, [size](void* mapped) { munmap(mapped, size); });
  const auto& header = *static_cast<const Header*>(memory);
  const char* at = static_cast<const char*>(memory);
  constexpr size_t kStart = offsetof(Header, fingerprint);
  if (header.format != kFormat || header.checksum != crc32c::Crc32c(at + kStart, size - kStart)) return std::nullopt;
  index.fingerprint_ = header.fingerprint;
  at += sizeof(Header);
  TakeSpan(at, header.pictures, index.pictures_);
  TakeSpan(at, header.watched, index.watched_);
  TakeSpan(at, header.unmatched, index.unmatched_);
  TakeSpan(at, header.undecodable, index.undecodable_);
  TakeSpan(at, header.unread, index.unread_);
  TakeSpan(at, header.text, index.text_);
  return index;
}

std::optional<FolderIndex> FolderIndex::Find(const Url& root, const DataContext& context) {
  std::optional<FolderIndex> index = root.is_local() ? Map(IndexPath(root, context.config)) : std::nullopt;
  if (!index) return index;
  const absl::Status holds = ForEachInParallel(std::ssize(index->watched_), kWaitingThreads, [&](int64_t i) {
    const FolderScan::Watched& watched = index->watched_[i];
    return watched.stamp != 0 && watched.stamp == StampOf(root / index->Text(watched.path)) ? absl::OkStatus()
                                                                                            : absl::AbortedError("");
  });
  return holds.ok() ? index : std::nullopt;
}

absl::StatusOr<FolderIndex> FolderIndex::Open(const Url& root, const DataContext& context) {
  const Path path = IndexPath(root, context.config);
  // Nothing tells that a bucket has changed, so it is listed at each start.
  const absl::StatusOr<File> lock = root.is_local() ? WaitForLock(path.string() + ".lock") : absl::CancelledError();
  if (std::optional<FolderIndex> kept = Find(root, context)) return *std::move(kept);
  const size_t earlier_faults = context.skipped.Undecodable().first.size();
  ASSIGN_OR_RETURN(FolderScan scan, ScanFolder(root, context));
  // Later commands read the index and not the tables, and must give the same warnings.
  const std::vector<std::string> faults = context.skipped.Undecodable().first;
  for (size_t i = earlier_faults; i < faults.size(); ++i) scan.undecodable.push_back(scan.Add(faults[i]));
  for (const auto& [kind, tally] : context.skipped.Remarks()) {
    for (const std::string& remark : tally.first) scan.unread.push_back(scan.Add(remark));
  }
  FolderIndex index(std::move(scan));
  if (!root.is_local() || index.pictures_.empty()) return index;
  if (const absl::Status written = lock.ok() ? index.Write(path) : lock.status(); !written.ok()) {
    LOG(WARNING) << "the folder's index cannot be kept, so each start makes it anew: " << written.message()
                 << " Set data.index_dir.";
    return index;
  }
  if (std::optional<FolderIndex> mapped = Map(path)) index = *std::move(mapped);
  malloc_trim(0);
  return index;
}

}  // namespace dalle2
