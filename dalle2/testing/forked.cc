#include "dalle2/testing/forked.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <memory>
#include <mutex>

#include "absl/strings/str_join.h"
#include "dalle2/base/logging.h"
#include "dalle2/testing/files.h"

namespace dalle2 {
namespace {

// With O_RDWR, opening does not wait for the server.
int OpenNewFifo(const Path& path) {
  PCHECK(mkfifo(path.c_str(), 0600) == 0);
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

class ForkServer {
 public:
  ForkServer(const std::string& program, Environment variables) {
    variables["LD_PRELOAD"] = "dalle2/testing/libfork_server.so";
    variables["DALLE2_FORK_REQUESTS"] = fifo_;
    process_ = std::make_unique<Process>(Arguments{program}, variables);
  }
  ~ForkServer() { close(requests_); }

  Finished Run(const Arguments& arguments) {
    const Path folder = NewFolder();
    Put(folder / "arguments", absl::StrJoin(arguments, std::string(1, '\0')) + '\0');
    Put(folder / "output", "");
    const std::string line = folder.string() + "\n";
    PCHECK(write(requests_, line.data(), line.size()) == std::ssize(line));
    if (!Eventually([&] { return Exists(folder / "status") || process_->HasEnded(); }))
      return {kHangs, "It hangs. " + Contents(folder / "output")};
    CHECK(Exists(folder / "status")) << "The fork server has ended. " << process_->Output();
    return {ShellStatus(std::stoi(Contents(folder / "status"))), Contents(folder / "output")};
  }

 private:
  const Path fifo_ = NewFolder() / "requests";
  const int requests_ = OpenNewFifo(fifo_);
  std::unique_ptr<Process> process_;
};

}  // namespace

Finished RunForked(const Arguments& arguments, Environment variables) {
  struct Running {
    Environment variables;
    std::unique_ptr<ForkServer> server;
  };
  static std::map<std::string, Running> by_program;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);

  // A command has the variables that its server started with.
  variables.merge(CurrentEnvironment());
  Running& running = by_program[arguments[0]];
  if (running.server == nullptr || running.variables != variables)
    running = {variables, std::make_unique<ForkServer>(arguments[0], variables)};
  Finished finished = running.server->Run(arguments);
  if (finished.status == kHangs) running.server.reset();
  return finished;
}

}  // namespace dalle2
