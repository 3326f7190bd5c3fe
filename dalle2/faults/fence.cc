#include "dalle2/faults/fence.h"

#include <unistd.h>

#include <atomic>
#include <ctime>

#include "dalle2/base/exit_status.h"
#include "dalle2/base/logging.h"
#include "dalle2/faults/restarts.h"

namespace dalle2 {
namespace {

std::atomic<bool> enabled = false;

// In a recipe, the fault may have been filed under another stage.
bool HasFailed(const Path& folder, const std::string& start) {
  return FindFaultFolder(folder, start) || FindFaultFolder(folder / "..", start);
}

void ExitIfReplaced() {
  static std::atomic<int64_t> passed_at = -1;
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);  // This clock also runs while the machine is suspended.
  if (passed_at == now.tv_sec) return;

  const Path folder = FaultFolder();
  const std::string start = FaultStart();
  // NFS may show an old lock file for a while, so another name in it is no proof by itself.
  if (!folder.empty() && ReadFile(folder / ".lock").value_or(start) != start && HasFailed(folder, start)) {
    LOG(ERROR) << "the run in " << folder.string() << " has gone on without this process, which writes nothing more.";
    _exit(kExitFailure);
  }
  passed_at = now.tv_sec;
}

}  // namespace

void EnableFence() {
  enabled = true;
  SetWriteGuard(ExitIfReplaced);
}

void SignLock(File& lock) {
  const bool is_empty = lock.Size().value_or(1) == 0 || ftruncate(lock.descriptor(), 0) == 0;
  if (!enabled) return;
  LOG_IF(WARNING, !is_empty || !lock.Write(FaultStart()).ok() || !lock.Sync().ok())
      << "cannot write " << lock.path().string() << ". If rank 0 freezes, the job cannot restart.";
}

bool LockHolderHasFailed(const Path& folder) {
  const std::string holder = ReadFile(folder / ".lock").value_or("");
  return !holder.empty() && HasFailed(folder, holder);
}

}  // namespace dalle2
