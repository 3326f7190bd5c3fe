// One way to reach files. storage.h adds retries and the cache, and is what the rest of the program uses.
// A fault that may pass gives absl::UnavailableError.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {

class Stream {
 public:
  virtual ~Stream() = default;
  // Returns how many bytes it read, which is 0 only at the end.
  virtual absl::StatusOr<int64_t> Read(std::span<char> out) = 0;
  // Passes over up to `bytes` if that is cheaper than reading them, and returns how many.
  virtual int64_t Skip(int64_t /*bytes*/) { return 0; }
};

struct FolderEntry {
  std::string name;
  bool is_folder = false;
  int64_t bytes = 0;  // 0 if the listing does not say.
};

struct Request {
  double timeout_s = 60;  // Without a byte.
  std::vector<std::string> http_headers;
};

class Transport {
 public:
  static constexpr int64_t kToTheEnd = -1;

  virtual ~Transport() = default;

  // The bytes from `offset` on. No more than `length` will be read.
  virtual absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t length) const = 0;
  // Nothing if there is no such file, and 0 if its size cannot be known.
  virtual absl::StatusOr<std::optional<int64_t>> Size(const Url& url) const = 0;
  // In no order. An error if this kind of place cannot be listed.
  virtual absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const = 0;
};

std::unique_ptr<Transport> MakeFileTransport();
std::unique_ptr<Transport> MakeHttpTransport(const Request& request);
std::unique_ptr<Transport> MakePipeTransport(const Request& request);
std::unique_ptr<Transport> MakeS3Transport(const Request& request);

// Only S3 can be written to.
absl::Status UploadToS3(const Path& from, const Url& to, const Request& request);
absl::Status DeleteFromS3(const Url& file, const Request& request);
absl::Status DeleteFolderFromS3(const Url& folder, const Request& request);

// The file of certificate authorities: the environment's, the system's, or the one that is packed with the program.
std::string CertificateBundle();

}  // namespace dalle2
