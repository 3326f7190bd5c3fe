#include "dalle2/training/run_folder.h"

#include <sys/file.h>

#include <cerrno>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/fields.h"
#include "dalle2/distributed/parallel/mesh.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {
namespace {

constexpr std::string_view kConfigName = "resolved_config.textproto";

bool HasContents(const Path& path) {
  std::error_code error;
  return Exists(path) && !std::filesystem::is_empty(path, error);
}

}  // namespace

absl::StatusOr<File> LockRunFolder(const Path& folder) {
  RETURN_IF_ERROR(At("--output_dir", MakeFolders(folder)));
  absl::StatusOr<File> lock = File::OpenToAppend(folder / ".lock");
  RETURN_IF_ERROR(At("--output_dir", lock.status()));
  if (flock(lock->descriptor(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno == EWOULDBLOCK)
    return BadInput("another job is writing to ", folder.string(), ". Stop it, or give another --output_dir.");
  LOG(WARNING) << "the file system of " << folder.string() << " has no locks, so nothing keeps a second job out of it.";
  return lock;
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
  const CheckpointHistory history(folder);
  ASSIGN_OR_RETURN(const std::vector<int64_t> steps, history.Steps());
  for (const int64_t step : steps) {
    const absl::StatusOr<Manifest> manifest = ReadManifest(history.Folder(step));
    if (manifest.ok()) return manifest->config();
    if (!absl::IsDataLoss(manifest.status())) return manifest.status();
  }
  if (steps.empty() && !HasContents(folder / "metrics.jsonl") && !HasContents(folder / "samples")) return std::nullopt;
  if (!Exists(folder / kConfigName)) {
    return BadInput(folder.string(), " holds results, and no ", kConfigName,
                    " that says whose. Give another --output_dir.");
  }
  ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / kConfigName));
  Config config;
  RETURN_IF_ERROR(ParseText(text, (folder / kConfigName).string(), config));
  return config;
}

absl::Status ResolveAndCheckConfig(Config& config, std::optional<Config> earlier, int ranks, const Path& folder) {
  ASSIGN_OR_RETURN(const MeshShape shape, MeshShape::Of(config, ranks));
  ranks = shape.data;
  TrainConfig& train = *config.mutable_train();
  if (!train.has_global_batch_size()) {
    const bool same_run = earlier && earlier->train().has_global_batch_size() &&
                          earlier->train().batch_size_per_rank() == train.batch_size_per_rank();
    train.set_global_batch_size(same_run ? earlier->train().global_batch_size() : train.batch_size_per_rank() * ranks);
  }
  if (earlier) {
    // An imported run has not been started on any ranks yet.
    if (!earlier->train().has_global_batch_size())
      earlier->mutable_train()->set_global_batch_size(train.global_batch_size());
    if (const std::vector<std::string> differences = LastingDifferences(*earlier, config); !differences.empty()) {
      return BadInput(folder.string(), " holds a run with another config (", absl::StrJoin(differences, "; "),
                      "). Give another --output_dir, or undo the change to resume.");
    }
  }
  if (train.global_batch_size() % ranks != 0) {
    return BadInput("train.global_batch_size is ", train.global_batch_size(), ", which ", ranks,
                    " ranks cannot share evenly. Start a number of ranks that divides it.");
  }
  return absl::OkStatus();
}

absl::Status WriteResolvedConfig(const Path& folder, Config config) {
  RewriteUrls(config, WithoutCredentials);
  return WriteFileAtomically(folder / kConfigName, PrintText(config));
}

}  // namespace dalle2
