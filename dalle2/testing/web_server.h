// A web server on loopback that can misbehave.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "dalle2/distributed/comm/sockets.h"

namespace dalle2 {

class WebServer {
 public:
  enum class Fault { kBusy, kCutInHalf, kStall, kIgnoreRange };

  WebServer();
  ~WebServer();

  std::string url() const;
  void Put(const std::string& path, std::string contents);
  // Each of the next GET requests meets one.
  void Expect(std::vector<Fault> faults);
  // It gets each request's first line and headers, and may give the whole answer in place of the usual one.
  using Interceptor = std::function<std::optional<std::string>(const std::string& request)>;
  void Intercept(Interceptor interceptor);
  // `status` is such as "200 OK", and may go on with more lines of headers.
  static std::string Response(std::string_view status, std::string_view body);
  // The first lines and headers of the requests so far.
  std::vector<std::string> requests() const;

 private:
  void Answer(int connection);

  Listener listener_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::string> files_ ABSL_GUARDED_BY(mutex_);
  std::vector<Fault> faults_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> requests_ ABSL_GUARDED_BY(mutex_);
  Interceptor interceptor_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace dalle2
