// A web server on loopback that can misbehave.
#pragma once

#include <map>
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
  // The first lines and headers of the requests so far.
  std::vector<std::string> requests() const;

 private:
  void Answer(int connection);

  Listener listener_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::string> files_ ABSL_GUARDED_BY(mutex_);
  std::vector<Fault> faults_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> requests_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace dalle2
