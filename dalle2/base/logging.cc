#include "dalle2/base/logging.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <ostream>
#include <string_view>

namespace dalle2 {
namespace {

std::atomic<int> logging_rank = -1;

bool TerminalCanErase() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

// glog puts a space after the prefix.
void WritePrefix(std::ostream& out, const google::LogMessage& message, void* /*data*/) {
  // The line may hold a progress bar, which may be another rank's.
  if (TerminalCanErase()) out << "\r\x1b[K";
  out << "dalle2";
  if (logging_rank >= 0 && message.severity() != google::GLOG_INFO) out << "[rank " << logging_rank << "]";
  out << ":";
  if (message.severity() == google::GLOG_WARNING) out << " warning:";
  if (message.severity() == google::GLOG_ERROR) out << " error:";
  if (message.severity() == google::GLOG_FATAL) out << " bug at " << message.basename() << ":" << message.line() << ":";
}

}  // namespace

void InitLogging(const char* program) {
  FLAGS_logtostderr = true;
  google::InitGoogleLogging(program);
  google::InstallPrefixFormatter(WritePrefix);
}

void SetLoggingRank(int rank, int size) {
  logging_rank = size > 1 ? rank : -1;
  // A process may become rank 0 when others are left out.
  static const int level_of_rank_zero = FLAGS_minloglevel;
  FLAGS_minloglevel = rank == 0 ? level_of_rank_zero : google::GLOG_WARNING;
}

}  // namespace dalle2
