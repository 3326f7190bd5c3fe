#include "dalle2/training/run_folder.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/amendments.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/fields.h"
#include "dalle2/config/resolved.h"
#include "dalle2/distributed/parallel/mesh.h"
#include "dalle2/faults/fence.h"
#include "dalle2/io/transport/url.h"
#include "dalle2/tracking/run_events.h"

namespace dalle2 {
namespace {

constexpr std::string_view kSavedName = ".saved_step";

bool HasContents(const Path& path) {
  std::error_code error;
  return Exists(path) && !std::filesystem::is_empty(path, error);
}

bool IsAtItsPath(const File& file) {
  struct stat opened{};
  struct stat named{};
  // Any other fault of a network file system may pass.
  if (stat(file.path().c_str(), &named) != 0) return errno != ENOENT && errno != ENOTDIR;
  if (fstat(file.descriptor(), &opened) != 0) return errno != ESTALE;
  return opened.st_ino == named.st_ino;
}

// The newest step that the run is known to have saved, or 0.
int64_t LastSavedStep(const Path& folder) {
  int64_t step = 0;
  if (absl::SimpleAtoi(ReadFile(folder / kSavedName).value_or(""), &step)) return step;
  // Older builds left no such note. But a job starts from a checkpoint, and ends with one unless it fails.
  const RunEvents events(folder);
  for (const nlohmann::json& event : events.all()) {
    const bool has_saved = TextOf(event, "event") == "start" ||
                           (TextOf(event, "event") == "end" && !TextOf(event, "text").starts_with("Failed"));
    if (int64_t at = 0; has_saved && absl::SimpleAtoi(TextOf(event, "step"), &at)) step = at;
  }
  return step;
}

absl::StatusOr<File> LockFileIn(const Path& folder, std::string_view flag) {
  RETURN_IF_ERROR(At(flag, MakeFolders(folder)));
  absl::StatusOr<File> lock = File::OpenToAppend(folder / ".lock");
  RETURN_IF_ERROR(At(flag, lock.status()));
  const int error = flock(lock->descriptor(), LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
  if (error == EWOULDBLOCK && LockHolderHasFailed(folder)) {
    LOG(INFO) << "Taking over " << folder.string() << " from a job that has failed, and still holds its lock.";
    RETURN_IF_ERROR(RemoveTree(lock->path()));
    return LockFileIn(folder, flag);
  }
  if (error == EWOULDBLOCK)
    return BadInput("another job is writing to ", folder.string(), ". Stop it, or give another ", flag, ".");
  LOG_IF(WARNING, error != 0) << "the file system of " << folder.string()
                              << " has no locks, so nothing keeps a second job out of it.";
  SignLock(*lock);
  return lock;
}

absl::Status CheckMayResume(const Config& earlier, const Config& config, const Path& folder, bool amend) {
  std::vector<std::string> fixed;
  std::vector<std::string> amendable;
  for (const Difference& difference : Differences(earlier, config)) {
    if (!difference.may_change) (difference.may_amend ? amendable : fixed).push_back(difference.Describe());
  }
  if (!fixed.empty()) {
    return BadInput(folder.string(), " holds a run with another config (", absl::StrJoin(fixed, "; "),
                    "), and neither --amend nor --from can change that. Undo the change, or start a new run in another "
                    "--output_dir. train.init_from lets it start from these weights.");
  }
  if (amend || amendable.empty()) return absl::OkStatus();
  return BadInput(folder.string(), " holds a run with another config (", absl::StrJoin(amendable, "; "),
                  "). Add --amend to go on with the change, or undo it to resume as before.");
}

}  // namespace

absl::StatusOr<RunFolderLock> RunFolderLock::Take(const Path& folder, std::string_view flag) {
  ASSIGN_OR_RETURN(File lock, LockFileIn(folder, flag));
  ASSIGN_OR_RETURN(File opened, File::OpenToRead(folder));
  return RunFolderLock(std::move(opened), std::move(lock));
}

absl::Status RunFolderLock::Check() const {
  if (!IsAtItsPath(folder_))
    return Failure(
        folder_.path().string(),
        " was deleted, moved or replaced while this job was using it. The job ends, and writes nothing more there.");
  if (IsAtItsPath(lock_)) return absl::OkStatus();
  // Someone has deleted the lock, or is deleting the whole folder, which must not be made again.
  if (!Exists(lock_.path())) return absl::OkStatus();
  return Failure("another job has taken over ", folder_.path().string(),
                 ", whose .lock was deleted. This job ends, and writes nothing more there.");
}

absl::StatusOr<std::optional<Manifest>> NewestManifest(const Path& folder) {
  const CheckpointHistory history(folder);
  ASSIGN_OR_RETURN(const std::vector<int64_t> steps, history.Steps());
  for (const int64_t step : steps) {
    absl::StatusOr<Manifest> manifest = ReadManifest(history.Folder(step));
    if (!absl::IsDataLoss(manifest.status())) return manifest;
  }
  return std::nullopt;
}

absl::Status CheckCheckpointsAreThere(const Path& folder) {
  const Path root = folder / "checkpoints";
  if (std::error_code error; std::filesystem::is_symlink(root, error) && !Exists(root))
    return BadInput(root.string(), " is a link to a folder that is not there. Mount its disk, or remove the link.");
  ASSIGN_OR_RETURN(const std::vector<int64_t> steps, CheckpointHistory(folder).Steps());
  const int64_t saved = LastSavedStep(folder);
  const bool has_logged = HasContents(folder / "metrics.jsonl");
  if (steps.empty() && saved > 0 && has_logged) {
    return BadInput(
        "the run in ", folder.string(), " has saved step ", saved, ", and ", root.string(),
        " now holds no checkpoint. Put them back. To start anew, give another --output_dir, or delete metrics.jsonl.");
  }
  LOG_IF(WARNING, steps.empty() && has_logged)
      << "the run in " << folder.string() << " ended before its first save, so it starts anew.";
  LOG_IF(WARNING, !steps.empty() && steps[0] < saved)
      << "the run has saved step " << saved << ", and its newest checkpoint is now that of step " << steps[0]
      << ". The steps after that are taken again.";
  return absl::OkStatus();
}

void NoteSavedStep(const Path& folder, int64_t step) {
  WriteFileAtomically(folder / kSavedName, absl::StrCat(step, "\n")).IgnoreError();
}

absl::Status KeepNullGpuApart(const Path& folder, bool holds_results, bool on_null_gpu) {
  const Path marker = folder / "NULL_GPU";
  if (Exists(marker) == on_null_gpu) return absl::OkStatus();
  if (!on_null_gpu) {
    return BadInput(folder.string(),
                    " was written on the null GPU, so its values are meaningless. Remove it, or use another folder.");
  }
  if (holds_results) {
    return BadInput(folder.string(),
                    " holds real results, which the null GPU would replace with meaningless ones. Use another folder.");
  }
  return WriteFileAtomically(marker, "The null GPU wrote this folder. Its values are meaningless.\n");
}

absl::StatusOr<std::optional<Config>> ConfigOfRun(const Path& folder) {
  ASSIGN_OR_RETURN(const std::optional<Manifest> manifest, NewestManifest(folder));
  ASSIGN_OR_RETURN(const Amendments amendments, ReadAmendments(folder, manifest));
  if (!amendments.empty() && (!manifest || amendments.back().step() >= manifest->step()))
    return amendments.back().after();
  if (manifest) return manifest->config();
  ASSIGN_OR_RETURN(const std::vector<int64_t> steps, CheckpointHistory(folder).Steps());
  if (steps.empty() && !HasContents(folder / "metrics.jsonl") && !HasContents(folder / "samples")) return std::nullopt;
  if (!Exists(folder / kResolvedConfigName)) {
    return BadInput(folder.string(), " holds results, and no ", kResolvedConfigName,
                    " that says whose. Give another --output_dir.");
  }
  ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / kResolvedConfigName));
  Config config;
  RETURN_IF_ERROR(ParseResolved(text, (folder / kResolvedConfigName).string(), config));
  return config;
}

absl::Status ResolveAndCheckConfig(Config& config, std::optional<Config> earlier, int ranks, const Path& folder,
                                   bool amend) {
  ASSIGN_OR_RETURN(const MeshShape shape, MeshShape::Of(config, ranks));
  ranks = shape.data;
  TrainConfig& train = *config.mutable_train();
  if (!train.has_global_batch_size()) {
    const bool same_run = earlier && earlier->train().has_global_batch_size() &&
                          earlier->train().batch_size_per_rank() == train.batch_size_per_rank();
    train.set_global_batch_size(same_run ? earlier->train().global_batch_size() : train.batch_size_per_rank() * ranks);
  }
  if (!config.data().has_order_version())
    config.mutable_data()->set_order_version(earlier.value_or(config).data().order_version());
  if (earlier) {
    // An imported run has not been started on any ranks yet.
    if (!earlier->train().has_global_batch_size())
      earlier->mutable_train()->set_global_batch_size(train.global_batch_size());
    RETURN_IF_ERROR(CheckMayResume(*earlier, config, folder, amend));
  }
  if (train.global_batch_size() < ranks) {
    return BadInput("train.global_batch_size is ", train.global_batch_size(), ", which leaves no sample for some of ",
                    ranks, " ranks. Start fewer ranks.");
  }
  return absl::OkStatus();
}

bool CanTrainOn(Config config, int ranks) {
  return ResolveAndCheckConfig(config, std::nullopt, ranks, /*folder=*/"").ok();
}

std::string NewRunId() { return absl::StrFormat("%08x%08x", std::random_device()(), std::random_device()()); }

absl::Status WriteResolvedConfig(const Path& folder, Config given, Config resolved) {
  RewriteUrls(given, WithoutCredentials);
  RewriteUrls(resolved, WithoutCredentials);
  return WriteFileAtomically(folder / kResolvedConfigName, PrintResolved(given, resolved));
}

}  // namespace dalle2
