#include "dalle2/base/logging.h"

#include <atomic>
#include <ostream>

namespace dalle2 {
namespace {

std::atomic<int> logging_rank = -1;

// glog puts a space after the prefix.
void WritePrefix(std::ostream& out, const google::LogMessage& message, void* /*data*/) {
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
  if (rank != 0) FLAGS_minloglevel = google::GLOG_WARNING;
}

}  // namespace dalle2
