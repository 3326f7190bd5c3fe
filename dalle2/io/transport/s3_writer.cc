#include "dalle2/io/transport/s3_writer.h"

#include "aws/core/utils/stream/PreallocatedStreamBuf.h"
#include "aws/s3/model/AbortMultipartUploadRequest.h"
#include "aws/s3/model/CompleteMultipartUploadRequest.h"
#include "aws/s3/model/CreateMultipartUploadRequest.h"
#include "aws/s3/model/DeleteObjectRequest.h"
#include "aws/s3/model/PutObjectRequest.h"
#include "aws/s3/model/UploadPartRequest.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/s3_client.h"

namespace dalle2 {
namespace {

namespace model = Aws::S3::Model;

constexpr int64_t kLeastPartBytes = 16 << 20;
constexpr int64_t kMostParts = 10000;  // S3's limit.

class Upload {
 public:
  Upload(const File& file, int64_t size, const Url& to, const Storage& storage)
      : file_(file), size_(size), to_(to), storage_(storage), client_(S3ClientFor(to, storage.options().request)) {}

  absl::Status InOnePiece() const {
    return Send(0, size_, [&](const std::shared_ptr<Aws::IOStream>& body) {
      auto put = RequestFor<model::PutObjectRequest>(to_);
      put.SetBody(body);
      return StatusOfS3(to_, client_.PutObject(put));
    });
  }

  absl::Status InParts() const {
    model::CreateMultipartUploadOutcome begun;
    RETURN_IF_ERROR(storage_.Retry(to_, [&] {
      begun = client_.CreateMultipartUpload(RequestFor<model::CreateMultipartUploadRequest>(to_));
      return StatusOfS3(to_, begun);
    }));
    const std::string& id = begun.GetResult().GetUploadId();
    absl::Status status = SendParts(id);
    if (status.ok()) return status;
    const absl::Status aborted = storage_.Retry(to_, [&] {
      return StatusOfS3(
          to_, client_.AbortMultipartUpload(RequestFor<model::AbortMultipartUploadRequest>(to_).WithUploadId(id)));
    });
    LOG_IF(WARNING, !aborted.ok()) << "the parts of an unfinished upload stay in the bucket: " << aborted.message();
    return status;
  }

 private:
  using Attempt = std::function<absl::Status(const std::shared_ptr<Aws::IOStream>&)>;

  absl::Status Send(int64_t offset, int64_t size, const Attempt& attempt) const {
    std::vector<unsigned char> bytes(size);
    RETURN_IF_ERROR(file_.ReadAt(offset, size, bytes.data()));
    return storage_.Retry(to_, [&] {
      Aws::Utils::Stream::PreallocatedStreamBuf buffer(bytes.data(), bytes.size());
      return attempt(std::make_shared<Aws::IOStream>(&buffer));
    });
  }

  absl::Status SendParts(const std::string& id) const {
    const int64_t part_bytes = S3PartBytes(size_);
    Aws::Vector<model::CompletedPart> parts((size_ + part_bytes - 1) / part_bytes);
    RETURN_IF_ERROR(ForEachInParallel(std::ssize(parts), /*threads=*/4, [&](int64_t i) {
      const int number = static_cast<int>(i) + 1;
      const int64_t offset = i * part_bytes;
      return Send(offset, std::min(part_bytes, size_ - offset), [&](const std::shared_ptr<Aws::IOStream>& body) {
        auto part = RequestFor<model::UploadPartRequest>(to_).WithUploadId(id).WithPartNumber(number);
        part.SetBody(body);
        const model::UploadPartOutcome outcome = client_.UploadPart(part);
        if (outcome.IsSuccess()) parts[i].WithPartNumber(number).SetETag(outcome.GetResult().GetETag());
        return StatusOfS3(to_, outcome);
      });
    }));
    auto complete = RequestFor<model::CompleteMultipartUploadRequest>(to_).WithUploadId(id);
    complete.SetMultipartUpload(model::CompletedMultipartUpload().WithParts(parts));
    return storage_.Retry(to_, [&] { return StatusOfS3(to_, client_.CompleteMultipartUpload(complete)); });
  }

  const File& file_;
  const int64_t size_;
  const Url& to_;
  const Storage& storage_;
  const Aws::S3::S3Client& client_;
};

}  // namespace

int64_t S3PartBytes(int64_t file_bytes) { return std::max(kLeastPartBytes, file_bytes / kMostParts + 1); }

absl::Status UploadToS3(const Path& from, const Url& to, const Storage& storage) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(from));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  const Upload upload(file, size, to, storage);
  return size <= kLeastPartBytes ? upload.InOnePiece() : upload.InParts();
}

absl::Status DeleteFromS3(const Url& file, const Storage& storage) {
  const Aws::S3::S3Client& client = S3ClientFor(file, storage.options().request);
  return storage.Retry(
      file, [&] { return StatusOfS3(file, client.DeleteObject(RequestFor<model::DeleteObjectRequest>(file))); });
}

absl::Status DeleteFolderFromS3(const Url& folder, const Storage& storage) {
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, storage.List(folder));
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(entries), kWaitingThreads, [&](int64_t i) {
    const Url child = folder / entries[i].name;
    return entries[i].is_folder ? DeleteFolderFromS3(child, storage) : DeleteFromS3(child, storage);
  }));
  // Some clients mark a folder with an empty object.
  return DeleteFromS3(folder.WithText(folder.text() + "/"), storage);
}

}  // namespace dalle2
