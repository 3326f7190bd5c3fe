#include "dalle2/io/transport/storage.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "dalle2/base/logging.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/io/transport/file_cache.h"
#include "dalle2/io/transport/hub_transport.h"
#include "dalle2/io/transport/waiting.h"

namespace dalle2 {
namespace {

std::unique_ptr<Transport> TransportFor(const Url& url, const Request& request) {
  if (url.scheme() == Url::Scheme::kHttp) return MakeHttpTransport(request);
  if (url.scheme() == Url::Scheme::kHub) return MakeHubTransport(request);
  if (url.scheme() == Url::Scheme::kS3) return MakeS3Transport(request);
  return url.is_local() ? MakeFileTransport() : MakePipeTransport(request);
}

std::string Question(std::string_view verb, const Url& url) {
  return absl::StrCat(verb, " ", static_cast<int>(url.scheme()), " ", url.text());
}

class ResumingStream : public Stream {
 public:
  // `known` is what a server has said of the whole file so far.
  ResumingStream(Storage storage, Url url, int64_t offset, int64_t length, FileInfo known)
      : storage_(std::move(storage)),
        url_(std::move(url)),
        offset_(offset),
        end_(length < 0 ? length : offset + length),
        file_bytes_(known.bytes),
        file_stamp_(known.stamp) {}

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    int64_t count = 0;
    RETURN_IF_ERROR(storage_.Retry(url_, [&]() -> absl::Status {
      std::unique_ptr<Stream> stream = std::move(stream_);
      if (stream == nullptr) {
        const int64_t length = end_ < 0 ? end_ : end_ - offset_;
        ASSIGN_OR_RETURN(stream, TransportFor(url_, storage_.options().request)->Open(url_, offset_, length));
      }
      ASSIGN_OR_RETURN(count, stream->Read(out));
      RETURN_IF_ERROR(CheckSize(stream->file_bytes(), count));
      RETURN_IF_ERROR(CheckStamp(stream->file_stamp()));
      stream_ = std::move(stream);
      return absl::OkStatus();
    }));
    offset_ += count;
    return count;
  }

  int64_t Skip(int64_t bytes) override {
    const int64_t skipped = stream_ == nullptr ? 0 : stream_->Skip(bytes);
    offset_ += skipped;
    return skipped;
  }

 private:
  // A proxy may end an answer early, or send its own page in place of the file. Neither may pass for the file's bytes.
  absl::Status CheckSize(int64_t told, int64_t count) {
    if (file_bytes_ == 0) file_bytes_ = told;
    if (told != 0 && told != file_bytes_) {
      return absl::UnavailableError(absl::StrCat("the answer has ", WithCommas(told), " bytes and the file had ",
                                                 WithCommas(file_bytes_),
                                                 ", so the file has changed or a proxy answers"));
    }
    if (count > 0 || offset_ >= file_bytes_ || offset_ == end_) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("the answer ended at byte ", offset_, " of ", file_bytes_));
  }

  absl::Status CheckStamp(uint64_t told) {
    if (file_stamp_ == 0) file_stamp_ = told;
    if (told == 0 || told == file_stamp_) return absl::OkStatus();
    return Failure(url_, " was replaced while this job was using it. Run the command again.");
  }

  Storage storage_;
  Url url_;
  int64_t offset_;
  int64_t end_;
  int64_t file_bytes_;
  uint64_t file_stamp_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace

absl::Status Storage::Retry(const Url& url, const std::function<absl::Status()>& attempt) const {
  // A server that says when to come back has not failed, so those waits have a limit of their own.
  constexpr double kLongestRateLimit = 3600;
  double limited_s = 0;
  for (int failures = 0;;) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status)) return status;
    if (const std::optional<double> delay = RetryDelay(status); delay && limited_s + *delay < kLongestRateLimit) {
      LOG_EVERY_T(WARNING, 10) << url.Shown() << ": " << status.message() << ". Waiting " << FormatSeconds(*delay)
                               << ", as the server asks.";
      limited_s += std::max(*delay, 30.0);
      RETURN_IF_ERROR(Pause(options_.request, std::max(*delay, 0.25)));
      continue;
    }
    if (failures >= options_.retries) {
      return absl::UnavailableError(
          absl::StrCat("cannot reach ", url, " in ", failures + 1, " attempts: ", status.message(), "."));
    }
    // A server that closes an idle connection is no news.
    if (failures == 1) {
      LOG_EVERY_T(WARNING, 10) << url.Shown() << ": " << status.message() << ". Trying again.";
    }
    RETURN_IF_ERROR(Pause(options_.request, std::min(std::ldexp(0.25, failures++), 30.0)));
  }
}

absl::StatusOr<Catalog::Answer> Storage::Ask(const Url& url, const std::string& question,
                                             const std::function<absl::StatusOr<Catalog::Answer>()>& ask) const {
  if (url.is_local() || options_.catalog == nullptr) return ask();
  if (std::optional<Catalog::Answer> known = options_.catalog->Find(question)) return *std::move(known);
  ASSIGN_OR_RETURN(Catalog::Answer answer, ask());
  options_.catalog->Add(question, answer);
  return answer;
}

FileInfo Storage::KnownInfo(const Url& url) const {
  if (options_.catalog == nullptr) return {};
  const std::optional<Catalog::Answer> known = options_.catalog->Find(Question("stat", url));
  return known && !known->entries.empty() ? known->entries[0].info : FileInfo();
}

std::unique_ptr<Stream> Storage::OpenCopy(const Url& url, int64_t offset) const {
  if (options_.cache_folder.empty() || url.is_local()) return nullptr;
  return OpenCachedCopy(url, KnownInfo(url), options_.cache_folder, offset);
}

absl::StatusOr<std::unique_ptr<Stream>> Storage::Open(const Url& url, int64_t offset) const {
  if (url.is_local()) return MakeFileTransport()->Open(url, offset, Transport::kToTheEnd);
  if (options_.cache_folder.empty())
    return std::make_unique<ResumingStream>(*this, url, offset, Transport::kToTheEnd, KnownInfo(url));
  ASSIGN_OR_RETURN(const std::optional<FileInfo> found, Stat(url));
  const FileInfo info = found.value_or(FileInfo());
  if (std::unique_ptr<Stream> copy = OpenCachedCopy(url, info, options_.cache_folder, offset)) return copy;
  auto remote = std::make_unique<ResumingStream>(*this, url, offset, Transport::kToTheEnd, info);
  if (!found || offset > 0) return remote;
  return CopyIntoCache(std::move(remote), url, info, {options_.cache_folder, options_.cache_bytes});
}

absl::StatusOr<std::string> Storage::Read(const Url& url, int64_t offset, int64_t most) const {
  if (const std::unique_ptr<Stream> copy = OpenCopy(url, offset)) return ReadUpTo(*copy, most);
  const auto read = [&]() -> absl::StatusOr<Catalog::Answer> {
    ResumingStream stream(*this, url, offset, most, KnownInfo(url));
    ASSIGN_OR_RETURN(std::string bytes, ReadUpTo(stream, most));
    return Catalog::Answer{.contents = std::move(bytes)};
  };
  ASSIGN_OR_RETURN(Catalog::Answer answer, Ask(url, Question(absl::StrCat("read ", offset, " ", most), url), read));
  return std::move(answer.contents);
}

absl::Status Storage::Download(const Url& from, const Path& to) const {
  ResumingStream stream(*this, from, 0, Transport::kToTheEnd, KnownInfo(from));
  ASSIGN_OR_RETURN(File file, File::Create(to));
  for (;;) {
    ASSIGN_OR_RETURN(const std::string block, ReadUpTo(stream, 4 << 20));
    if (block.empty()) return file.Sync();
    RETURN_IF_ERROR(file.Write(block));
  }
}

absl::Status Storage::AddToCache(const Url& url) const {
  if (options_.cache_folder.empty() || url.is_local() || OpenCopy(url, 0) != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::optional<FileInfo> info, Stat(url));
  if (!info || info->bytes > options_.cache_bytes / 2) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, Open(url));
  // Another reader may be making the copy.
  if (!IsCopying(*stream)) return absl::OkStatus();
  for (;;) {
    ASSIGN_OR_RETURN(const std::string block, ReadUpTo(*stream, 256 << 10));
    if (block.empty()) return absl::OkStatus();
  }
}

void Storage::RemoveFromCache(const Url& url) const {
  if (!options_.cache_folder.empty()) RemoveCachedCopy(url, KnownInfo(url), options_.cache_folder);
}

absl::StatusOr<std::optional<FileInfo>> Storage::Stat(const Url& url) const {
  const auto stat = [&]() -> absl::StatusOr<Catalog::Answer> {
    absl::StatusOr<std::optional<FileInfo>> info;
    RETURN_IF_ERROR(Retry(url, [&] { return (info = TransportFor(url, options_.request)->Stat(url)).status(); }));
    return *info ? Catalog::Answer{.entries = {{.info = **info}}} : Catalog::Answer();
  };
  ASSIGN_OR_RETURN(const Catalog::Answer answer, Ask(url, Question("stat", url), stat));
  return answer.entries.empty() ? std::nullopt : std::optional(answer.entries[0].info);
}

absl::StatusOr<std::optional<int64_t>> Storage::Size(const Url& url) const {
  ASSIGN_OR_RETURN(const std::optional<FileInfo> info, Stat(url));
  return info ? std::optional(info->bytes) : std::nullopt;
}

absl::StatusOr<bool> Storage::Has(const Url& url) const {
  const absl::StatusOr<std::optional<FileInfo>> info = Stat(url);
  if (absl::IsInvalidArgument(info.status())) return false;
  RETURN_IF_ERROR(info.status());
  return info->has_value();
}

absl::StatusOr<std::vector<std::optional<FileInfo>>> Storage::StatAll(const std::vector<Url>& urls) const {
  constexpr size_t kWorthListing = 20;
  const Hub hub = options_.request.hub.value_or(Hub::FromEnvironment(CurrentEnvironment()));
  std::vector<std::optional<FileInfo>> infos(urls.size());
  std::map<std::string, std::vector<FolderEntry>> listings;
  for (size_t i = 0; i < urls.size() && urls.size() >= kWorthListing; ++i) {
    const Url name = AsHubUrl(urls[i], hub).value_or(urls[i]);
    if (name.is_local() || !name.can_list()) continue;
    const auto [listing, is_new] = listings.try_emplace(name.parent().text());
    if (is_new) {
      // A place that refuses to be listed may still be read.
      absl::StatusOr<std::vector<FolderEntry>> entries = List(name.parent());
      if (!absl::IsInvalidArgument(entries.status())) RETURN_IF_ERROR(entries.status());
      if (entries.ok()) listing->second = *std::move(entries);
    }
    const auto entry = std::ranges::lower_bound(listing->second, name.name(), {}, &FolderEntry::name);
    if (entry == listing->second.end() || entry->name != name.name() || entry->is_folder) continue;
    infos[i] = entry->info;
    if (options_.catalog != nullptr)
      options_.catalog->Add(Question("stat", urls[i]), {.entries = {{.info = entry->info}}});
  }
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(urls), kWaitingThreads, [&](int64_t i) -> absl::Status {
    if (infos[i]) return absl::OkStatus();
    ASSIGN_OR_RETURN(infos[i], Stat(urls[i]));
    return absl::OkStatus();
  }));
  return infos;
}

absl::StatusOr<std::vector<FolderEntry>> Storage::List(const Url& folder) const {
  const auto list = [&]() -> absl::StatusOr<Catalog::Answer> {
    absl::StatusOr<std::vector<FolderEntry>> entries;
    RETURN_IF_ERROR(
        Retry(folder, [&] { return (entries = TransportFor(folder, options_.request)->List(folder)).status(); }));
    std::ranges::sort(*entries, {}, &FolderEntry::name);
    return Catalog::Answer{.entries = *std::move(entries)};
  };
  ASSIGN_OR_RETURN(Catalog::Answer answer, Ask(folder, Question("list", folder), list));
  return std::move(answer.entries);
}

absl::StatusOr<std::string> ReadUpTo(Stream& stream, int64_t most) {
  std::string bytes;
  int64_t done = 0;
  while (done < most) {
    if (done == std::ssize(bytes)) bytes.resize(std::min(most, std::max<int64_t>(2 * done, 64 << 10)));
    ASSIGN_OR_RETURN(const int64_t count, stream.Read(std::span(bytes).subspan(done)));
    if (count == 0) break;
    done += count;
  }
  bytes.resize(done);
  return bytes;
}

}  // namespace dalle2
