// Reads from S3.

#include <algorithm>
#include <future>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "aws/s3/model/GetObjectRequest.h"
#include "aws/s3/model/ListObjectsV2Request.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/file_kind.h"
#include "dalle2/io/transport/s3_client.h"
#include "dalle2/io/transport/waiting.h"

namespace dalle2 {
namespace {

namespace model = Aws::S3::Model;
using Aws::Http::HttpResponseCode;

// Each is one request, so no connection stands idle while a lane waits.
constexpr int64_t kBlockBytes = 2 << 20;

struct Block {
  std::string bytes;
  FileInfo file;
};

// Some servers quote an ETag in a listing, and some do not.
uint64_t StampOf(std::string_view etag) { return Hash(0, absl::StripSuffix(absl::StripPrefix(etag, "\""), "\"")); }

// Nothing if there is no such object. Unlike HEAD, a GET that fails says why.
absl::StatusOr<std::optional<Block>> GetRange(const Url& url, const Request& request, int64_t offset, int64_t size) {
  auto get = RequestFor<model::GetObjectRequest>(url);
  get.SetRange(absl::StrCat("bytes=", offset, "-", offset + size - 1));
  // The SDK cannot give up on a request that has stalled, so that runs on a thread which can be left behind.
  model::GetObjectOutcomeCallable answer = S3ClientFor(url, request).GetObjectCallable(get);
  for (const absl::Time start = absl::Now();
       answer.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready;) {
    absl::Status waiting = KeepWaiting(request, absl::ToDoubleSeconds(absl::Now() - start));
    if (absl::IsCancelled(waiting)) return waiting;  // The SDK has its own timeout.
  }
  const model::GetObjectOutcome outcome = answer.get();
  if (!outcome.IsSuccess()) {
    const HttpResponseCode code = outcome.GetError().GetResponseCode();
    if (code == HttpResponseCode::REQUESTED_RANGE_NOT_SATISFIABLE) return Block();
    if (code == HttpResponseCode::NOT_FOUND && outcome.GetError().GetExceptionName() != "NoSuchBucket")
      return std::nullopt;
    return FromS3Error(url, outcome.GetError());
  }
  const model::GetObjectResult& result = outcome.GetResult();
  Block block = {std::string(size, 0), {.stamp = StampOf(result.GetETag())}};
  const std::string& range = result.GetContentRange();
  if (!absl::SimpleAtoi(range.substr(range.rfind('/') + 1), &block.file.bytes)) {
    // The server has sent the whole object.
    std::string start(64, 0);
    start.resize(result.GetBody().read(start.data(), std::ssize(start)).gcount());
    if (IsWebPage(start)) return absl::UnavailableError(kProxyPage);
    block.file.bytes = result.GetContentLength();
    result.GetBody().clear();
    result.GetBody().seekg(offset);
  }
  block.bytes.resize(result.GetBody().read(block.bytes.data(), size).gcount());
  return block;
}

class S3Stream : public Stream {
 public:
  S3Stream(Url url, Request request, int64_t offset, int64_t end)
      : url_(std::move(url)), request_(std::move(request)), offset_(offset), end_(end) {}

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    if (rest_.empty() && offset_ < end_) {
      ASSIGN_OR_RETURN(std::optional<Block> block,
                       GetRange(url_, request_, offset_, std::min(kBlockBytes, end_ - offset_)));
      if (!block) return FileError("read", url_.Shown(), ENOENT);
      block_ = *std::move(block);
      rest_ = block_.bytes;
      offset_ += std::ssize(rest_);
      end_ = std::min(end_, block_.file.bytes);
    }
    const size_t count = rest_.copy(out.data(), out.size());
    rest_.remove_prefix(count);
    return count;
  }

  int64_t Skip(int64_t bytes) override {
    const int64_t buffered = std::min(bytes, std::ssize(rest_));
    const int64_t unread = std::clamp<int64_t>(block_.file.bytes - offset_, 0, bytes - buffered);
    rest_.remove_prefix(buffered);
    offset_ += unread;
    return buffered + unread;
  }

  int64_t file_bytes() const override { return block_.file.bytes; }
  uint64_t file_stamp() const override { return block_.file.stamp; }

 private:
  Url url_;
  Request request_;
  int64_t offset_;
  int64_t end_;
  Block block_;
  std::string_view rest_;
};

class S3Transport : public Transport {
 public:
  explicit S3Transport(Request request) : request_(std::move(request)) {}

  absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t length) const override {
    return std::make_unique<S3Stream>(url, request_, offset, length < 0 ? INT64_MAX : offset + length);
  }

  absl::StatusOr<std::optional<FileInfo>> Stat(const Url& url) const override {
    ASSIGN_OR_RETURN(const std::optional<Block> block, GetRange(url, request_, 0, 1));
    return block ? std::optional(block->file) : std::nullopt;
  }

  // A folder with nothing in it does not exist, so a missing one is empty.
  absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const override {
    std::string prefix = KeyOf(folder);
    if (!prefix.empty() && !prefix.ends_with('/')) prefix += '/';
    auto list = model::ListObjectsV2Request().WithBucket(BucketOf(folder)).WithPrefix(prefix).WithDelimiter("/");
    std::vector<FolderEntry> entries;
    const auto add = [&](std::string_view key, bool is_folder, FileInfo info) {
      const std::string_view name = absl::StripSuffix(absl::StripPrefix(key, prefix), "/");
      if (!name.empty()) entries.push_back({std::string(name), is_folder, info});
    };
    for (;;) {
      const model::ListObjectsV2Outcome outcome = S3ClientFor(folder, request_).ListObjectsV2(list);
      RETURN_IF_ERROR(StatusOfS3(folder, outcome));
      const model::ListObjectsV2Result& page = outcome.GetResult();
      for (const model::CommonPrefix& child : page.GetCommonPrefixes()) add(child.GetPrefix(), true, {});
      for (const model::Object& object : page.GetContents())
        add(object.GetKey(), object.GetKey().ends_with('/'), {object.GetSize(), StampOf(object.GetETag())});
      if (!page.GetIsTruncated()) return entries;
      list.SetContinuationToken(page.GetNextContinuationToken());
    }
  }

 private:
  Request request_;
};

}  // namespace

std::unique_ptr<Transport> MakeS3Transport(const Request& request) { return std::make_unique<S3Transport>(request); }

}  // namespace dalle2
