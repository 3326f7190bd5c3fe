#include "dalle2/io/transport/storage.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/file_cache.h"

namespace dalle2 {
namespace {

std::unique_ptr<Transport> TransportFor(const Url& url, const Request& request) {
  if (url.scheme() == Url::Scheme::kHttp) return MakeHttpTransport(request);
  if (url.scheme() == Url::Scheme::kS3) return MakeS3Transport(request);
  return url.is_local() ? MakeFileTransport() : MakePipeTransport(request);
}

class ResumingStream : public Stream {
 public:
  ResumingStream(Storage storage, Url url, int64_t offset, int64_t length)
      : storage_(std::move(storage)),
        url_(std::move(url)),
        offset_(offset),
        end_(length < 0 ? length : offset + length) {}

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    int64_t count = 0;
    RETURN_IF_ERROR(storage_.Retry(url_, [&]() -> absl::Status {
      std::unique_ptr<Stream> stream = std::move(stream_);
      if (stream == nullptr) {
        const int64_t length = end_ < 0 ? end_ : end_ - offset_;
ASSIGN_OR_RETURN(stream, TransportFor(url_, storage_.options().request)->Open(url_, offset_, length));
      }
      ASSIGN_OR_RETURN(count, stream->Read(out));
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
  Storage storage_;
  Url url_;
  int64_t offset_;
  int64_t end_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace

absl::Status Storage::Retry(const Url& url, const std::function<absl::Status()>& attempt) const {
  for (int failures = 0;; ++failures) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status)) return status;
    if (failures >= options_.retries) {
      return absl::UnavailableError(
          absl::StrCat("cannot reach ", url, " in ", failures + 1, " attempts: ", status.message(), "."));
    }
    // A server that closes an idle connection is no news.
    if (failures == 1) {
      LOG_EVERY_T(WARNING, 10) << url.Shown() << ": " << status.message() << ". Trying again.";
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(std::ldexp(0.25, failures), 30.0)));
  }
}

absl::StatusOr<std::unique_ptr<Stream>> Storage::Open(const Url& url, int64_t offset) const {
  if (url.is_local()) return MakeFileTransport()->Open(url, offset, Transport::kToTheEnd);
  auto remote = std::make_unique<ResumingStream>(*this, url, offset, Transport::kToTheEnd);
  if (options_.cache_folder.empty() || offset > 0) return remote;
  ASSIGN_OR_RETURN(const std::optional<int64_t> size, Size(url));
  if (!size) return remote;
  return ThroughCache(std::move(remote), url, *size, {options_.cache_folder, options_.cache_bytes});
}

absl::StatusOr<std::string> Storage::Read(const Url& url, int64_t offset, int64_t most) const {
  ResumingStream stream(*this, url, offset, most);
  return ReadUpTo(stream, most);
}

absl::Status Storage::Download(const Url& from, const Path& to) const {
  ResumingStream stream(*this, from, 0, Transport::kToTheEnd);
  ASSIGN_OR_RETURN(File file, File::Create(to));
  for (;;) {
    ASSIGN_OR_RETURN(const std::string block, ReadUpTo(stream, 4 << 20));
    if (block.empty()) return file.Sync();
    RETURN_IF_ERROR(file.Write(block));
  }
}

absl::StatusOr<std::optional<int64_t>> Storage::Size(const Url& url) const {
  absl::StatusOr<std::optional<int64_t>> size;
  RETURN_IF_ERROR(Retry(url, [&] { return (size = TransportFor(url, options_.request)->Size(url)).status(); }));
  return size;
}

absl::StatusOr<std::vector<FolderEntry>> Storage::List(const Url& folder) const {
  absl::StatusOr<std::vector<FolderEntry>> entries;
  RETURN_IF_ERROR(
      Retry(folder, [&] { return (entries = TransportFor(folder, options_.request)->List(folder)).status(); }));
  std::ranges::sort(*entries, {}, &FolderEntry::name);
  return entries;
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
