// One way to reach files. storage.h adds retries and the cache, and is what the rest of the program uses.
// A fault that may pass gives absl::UnavailableError.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/hub_settings.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {

// What a transport answers if it gets a web page that it cannot tell to be the file.
inline constexpr std::string_view kProxyPage = "the answer is a web page, as from a proxy or a login, and not the file";

class Stream {
 public:
  virtual ~Stream() = default;
  // Returns how many bytes it read, which is 0 only at the end.
  virtual absl::StatusOr<int64_t> Read(std::span<char> out) = 0;
  // Passes over up to `bytes` if that is cheaper than reading them, and returns how many.
  virtual int64_t Skip(int64_t /*bytes*/) { return 0; }
  // After a read: the size that the server gave for the whole file, or 0.
  virtual int64_t file_bytes() const { return 0; }
  // After a read: the file's stamp, if its listings give the same one. Otherwise 0.
  virtual uint64_t file_stamp() const { return 0; }
};

// Each field is 0 if it cannot be known.
struct FileInfo {
  int64_t bytes = 0;
  uint64_t stamp = 0;  // A local file's modification time in nanoseconds, or a hash of a remote file's ETag.
};

struct FolderEntry {
  std::string name;
  bool is_folder = false;
  FileInfo info;  // Only remote listings give it.
};

struct Request {
  double timeout_s = 60;       // Without a byte.
  bool interruptible = false;  // Whether InterruptWaits() applies.
  std::optional<Hub> hub;      // Default: the environment's.
};

class Transport {
 public:
  static constexpr int64_t kToTheEnd = -1;

  virtual ~Transport() = default;

  // The bytes from `offset` on. No more than `length` will be read.
  virtual absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t length) const = 0;
  // Nothing if there is no such file.
  virtual absl::StatusOr<std::optional<FileInfo>> Stat(const Url& url) const = 0;
  // In no order. An error if this kind of place cannot be listed.
  virtual absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const = 0;
};

std::unique_ptr<Transport> MakeFileTransport();
std::unique_ptr<Transport> MakeHttpTransport(const Request& request);
std::unique_ptr<Transport> MakeHubTransport(const Request& request);
std::unique_ptr<Transport> MakePipeTransport(const Request& request);
std::unique_ptr<Transport> MakeS3Transport(const Request& request);

}  // namespace dalle2
