#include "dalle2/cli/process.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "dalle2/base/exceptions.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

[[noreturn]] void ReportUncaughtException() {
  try {
    if (const std::exception_ptr thrown = std::current_exception()) std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    LOG(ERROR) << FromException(error).message();
    _exit(kExitFailure);
  } catch (...) {
    LOG(ERROR) << "a library has thrown an unknown exception.";
  }
  std::abort();
}

}  // namespace

void PrepareProcess() {
  // The next file to be opened would take the number of a closed stream, and the log would be written into it. Writes
  // to this one fail, as they should.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  // A write to a closed pipe, or beyond a limit on a file's size, then fails as on a full disk. Ctrl-C on
  // `train | tee log` ends tee first, and the run has yet to save.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Gloo has a socket for each other rank.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 65536));
    setrlimit(RLIMIT_NOFILE, &files);
  }
  std::set_terminate(ReportUncaughtException);
}

absl::Status FlushStandardOutput() {
  if (std::cout.flush()) return absl::OkStatus();
  return Failure("cannot write to standard output: it is closed, or its disk is full.");
}

}  // namespace dalle2
