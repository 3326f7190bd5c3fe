#include "dalle2/checkpoint/history.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/subfolder.h"

namespace dalle2 {

absl::StatusOr<std::vector<int64_t>> CheckpointHistory::Steps() const {
  std::vector<int64_t> steps;
  if (!Exists(root_)) return steps;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(root_));
  for (const std::string& name : names) {
    int64_t step = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(name, "step_"), &step) && Folder(step).filename() == name)
      steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater<>());
  return steps;
}

Path CheckpointHistory::Folder(int64_t step) const { return root_ / absl::StrCat("step_", step); }

absl::Status CheckpointHistory::Begin() const {
  RETURN_IF_ERROR(RemoveTree(Draft()));
  RETURN_IF_ERROR(MakeSubfolder(root_));
  return MakeSubfolder(Draft());
}

absl::Status CheckpointHistory::Commit(int64_t step) const { return RenameDurably(Draft(), Folder(step)); }

absl::Status CheckpointHistory::Prune(int keep, const std::function<bool(int64_t step)>& wanted) const {
  ASSIGN_OR_RETURN(const std::vector<int64_t> steps, Steps());
  for (size_t i = keep; keep > 0 && i < steps.size(); ++i) {
    if (wanted(steps[i])) continue;
    RETURN_IF_ERROR(RenameDurably(Folder(steps[i]), Draft()));
    RETURN_IF_ERROR(RemoveTree(Draft()));
  }
  return absl::OkStatus();
}

void CheckpointHistory::MarkBest(int64_t step) const {
  const Path link = root_.parent_path() / "best";
  std::error_code error;
  if (std::filesystem::is_symlink(link, error)) std::filesystem::remove(link, error);
  if (step < 0) return;
  std::filesystem::create_directory_symlink(root_.filename() / Folder(step).filename(), link, error);
  LOG_IF(WARNING, error) << "cannot make " << link.string() << " a link to step " << step << ": " << error.message()
                         << ".";
}

absl::StatusOr<Path> CheckpointHistory::SetAside(int64_t step) const {
  Path aside = root_ / absl::StrCat("damaged_", step);
  while (Exists(aside)) aside += "_again";
  RETURN_IF_ERROR(RenameDurably(Folder(step), aside));
  return aside;
}

Path ResolveStage(std::string_view name, const Path& run_folder) {
  return absl::ConsumePrefix(&name, "stage:") ? (run_folder / ".." / name).lexically_normal() : Path(name);
}

absl::StatusOr<Path> FindCheckpoint(const Path& path) {
  std::error_code error;
  if (const Path link = (path / "").parent_path();
      link.filename() == "best" && std::filesystem::is_symlink(link, error) && Exists(link / "manifest.textproto"))
    return link.parent_path() / std::filesystem::read_symlink(link, error);
  if (Exists(path / "manifest.textproto")) return path;
  for (const Path& run : {path, path / ".."}) {
    if (run != path && (path / "").parent_path().filename() != "checkpoints") break;
    const CheckpointHistory history(run);
    ASSIGN_OR_RETURN(const std::vector<int64_t> steps, history.Steps());
    if (!steps.empty()) return history.Folder(steps[0]).lexically_normal();
  }
  if (Exists(path / "recipe.textproto")) {
    return BadInput(path.string(), " holds a recipe, and not one run. Name a stage, as in ", (path / "STAGE").string(),
                    ".");
  }
  if (Exists(path) && !IsFolder(path)) {
    return BadInput(path.string(),
                    " is a file, and holds no checkpoint. Give a run's folder. `dalle2 convert import` makes one of a "
                    "Python trainer's file.");
  }
  return BadInput(path.string(), Exists(path) ? " holds no checkpoint" : " does not exist",
                  ". Give the --output_dir of a run that has saved, or one of its checkpoints/step_N.");
}

}  // namespace dalle2
