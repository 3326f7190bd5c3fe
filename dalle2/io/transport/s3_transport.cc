// S3, through Arrow's file system and so through AWS's own client, with its chain of credentials.

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "arrow/buffer.h"
#include "arrow/filesystem/s3fs.h"
#include "dalle2/base/environment.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {
namespace {

using arrow::fs::FileInfo;
using arrow::fs::S3FileSystem;

// Each is one request, so no connection stands idle while a lane waits.
constexpr int64_t kBlockBytes = 4 << 20;

absl::Status FromArrow(const Url& url, const arrow::Status& status) {
  if (status.ok()) return absl::OkStatus();
  constexpr std::array kLasting = {"ACCESS_DENIED",   "INVALID_ACCESS_KEY", "SIGNATURE_DOES_NOT_MATCH",
                                   "NO_SUCH_",        "does not exist",     "RESOURCE_NOT_FOUND",
                                   "HTTP status 301", "PermanentRedirect"};
  const auto said = [&](const char* text) { return absl::StrContains(status.message(), text); };
  if (status.IsIOError() && std::ranges::none_of(kLasting, said)) return absl::UnavailableError(status.message());
  return BadInput("cannot use ", url, ": ", status.message(), ". Check the name, the AWS credentials and AWS_REGION.");
}

template <typename T>
absl::StatusOr<T> FromArrow(const Url& url, arrow::Result<T> result) {
  RETURN_IF_ERROR(FromArrow(url, result.status()));
  return *std::move(result);
}

std::string FirstSet(std::initializer_list<const char*> names) {
  const Environment environment = CurrentEnvironment();
  for (const char* name : names) {
    if (std::string value = Lookup(environment, name); !value.empty()) return value;
  }
  return "";
}

absl::StatusOr<std::shared_ptr<S3FileSystem>> Connect(const Url& url, const std::string& bucket, double timeout_s) {
  if (!arrow::fs::IsS3Initialized()) {
    RETURN_IF_ERROR(FromArrow(url, arrow::fs::Initialize({.tls_ca_file_path = CertificateBundle()})));
    RETURN_IF_ERROR(FromArrow(url, arrow::fs::InitializeS3({.log_level = arrow::fs::S3LogLevel::Off})));
  }
  arrow::fs::S3Options options = arrow::fs::S3Options::Defaults();
  options.connect_timeout = options.request_timeout = timeout_s;
  options.retry_strategy = arrow::fs::S3RetryStrategy::GetAwsStandardRetryStrategy(1);  // Storage retries.
  options.region = FirstSet({"AWS_REGION", "AWS_DEFAULT_REGION"});
  const std::string endpoint = FirstSet({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"});
  std::string_view host = endpoint;
  if (absl::ConsumePrefix(&host, "http://")) options.scheme = "http";
  options.endpoint_override = absl::StripSuffix(absl::StripPrefix(host, "https://"), "/");
  // The bucket need not be in the region that the user works in.
  if (endpoint.empty()) options.region = arrow::fs::ResolveS3BucketRegion(bucket).ValueOr(options.region);
  return FromArrow(url, S3FileSystem::Make(options));
}

absl::StatusOr<std::shared_ptr<S3FileSystem>> ClientFor(const Url& url, const Request& request) {
  static absl::Mutex mutex;
  static auto& clients = *new std::map<std::string, std::shared_ptr<S3FileSystem>>();
  const std::string bucket = url.text().substr(0, url.text().find('/'));
  const absl::MutexLock lock(mutex);
  std::shared_ptr<S3FileSystem>& client = clients[bucket];
  if (client == nullptr) {
    ASSIGN_OR_RETURN(client, Connect(url, bucket, request.timeout_s));
  }
  return client;
}

class S3Stream : public Stream {
 public:
  S3Stream(Url url, std::shared_ptr<arrow::io::RandomAccessFile> file, int64_t offset, int64_t end)
      : url_(std::move(url)), file_(std::move(file)), offset_(offset), end_(end) {}

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    if (rest_.empty() && offset_ < end_) {
      ASSIGN_OR_RETURN(block_, FromArrow(url_, file_->ReadAt(offset_, std::min(kBlockBytes, end_ - offset_))));
      if (block_->size() == 0) return absl::UnavailableError("it sent less than the object's size");
      rest_ = std::string_view(*block_);
      offset_ += block_->size();
    }
    const size_t count = rest_.copy(out.data(), out.size());
    rest_.remove_prefix(count);
    return count;
  }

  int64_t Skip(int64_t bytes) override {
    const int64_t buffered = std::min(bytes, std::ssize(rest_));
    const int64_t unread = std::clamp<int64_t>(end_ - offset_, 0, bytes - buffered);
    rest_.remove_prefix(buffered);
    offset_ += unread;
    return buffered + unread;
  }

 private:
  Url url_;
  std::shared_ptr<arrow::io::RandomAccessFile> file_;
  int64_t offset_;
  int64_t end_;
  std::shared_ptr<arrow::Buffer> block_;
  std::string_view rest_;
};

class S3Transport : public Transport {
 public:
  explicit S3Transport(Request request) : request_(std::move(request)) {}

  absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t length) const override {
    ASSIGN_OR_RETURN(const auto client, ClientFor(url, request_));
    ASSIGN_OR_RETURN(auto file, FromArrow(url, client->OpenInputFile(url.text())));
    ASSIGN_OR_RETURN(const int64_t size, FromArrow(url, file->GetSize()));
    return std::make_unique<S3Stream>(url, std::move(file), offset,
                                      length < 0 ? size : std::min(size, offset + length));
  }

  absl::StatusOr<std::optional<int64_t>> Size(const Url& url) const override {
    ASSIGN_OR_RETURN(const auto client, ClientFor(url, request_));
    ASSIGN_OR_RETURN(const FileInfo info, FromArrow(url, client->GetFileInfo(url.text())));
    return info.IsFile() ? std::optional(info.size()) : std::nullopt;
  }

  // A folder with nothing in it does not exist, so a missing one is empty.
  absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const override {
    ASSIGN_OR_RETURN(const auto client, ClientFor(folder, request_));
    arrow::fs::FileSelector selector;
    selector.base_dir = absl::StripSuffix(folder.text(), "/");
    selector.allow_not_found = true;
    ASSIGN_OR_RETURN(const std::vector<FileInfo> infos, FromArrow(folder, client->GetFileInfo(selector)));
    std::vector<FolderEntry> entries;
    entries.reserve(infos.size());
    for (const FileInfo& info : infos)
      entries.push_back({info.base_name(), info.IsDirectory(), std::max<int64_t>(info.size(), 0)});
    return entries;
  }

 private:
  Request request_;
};

}  // namespace

std::unique_ptr<Transport> MakeS3Transport(const Request& request) { return std::make_unique<S3Transport>(request); }

absl::Status UploadToS3(const Path& from, const Url& to, const Request& request) {
  ASSIGN_OR_RETURN(const auto client, ClientFor(to, request));
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(from));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  ASSIGN_OR_RETURN(const auto out, FromArrow(to, client->OpenOutputStream(to.text())));
  std::string block(std::min(size, 4 * kBlockBytes), '\0');
  absl::Status status;
  for (int64_t done = 0; done < size && status.ok(); done += std::ssize(block)) {
    const int64_t count = std::min(std::ssize(block), size - done);
    status = file.ReadAt(done, count, block.data());
    if (status.ok()) status = FromArrow(to, out->Write(block.data(), count));
    // Otherwise the parts would queue up in memory faster than they are sent.
    if (status.ok() && done / std::ssize(block) % 8 == 7) status = FromArrow(to, out->Flush());
  }
  if (status.ok()) status = FromArrow(to, out->Close());
  // Left alone, the stream would commit what it has as the whole object.
  if (!status.ok()) FromArrow(to, out->Abort()).IgnoreError();
  return status;
}

absl::Status DeleteFolderFromS3(const Url& folder, const Request& request) {
  ASSIGN_OR_RETURN(const auto client, ClientFor(folder, request));
  return FromArrow(folder, client->DeleteDir(folder.text()));
}

absl::Status DeleteFromS3(const Url& file, const Request& request) {
  ASSIGN_OR_RETURN(const auto client, ClientFor(file, request));
  return FromArrow(file, client->DeleteFile(file.text()));
}

}  // namespace dalle2
