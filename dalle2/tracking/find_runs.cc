#include "dalle2/tracking/find_runs.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/config/fields.h"

namespace dalle2 {
namespace {

absl::StatusOr<std::vector<Path>> StartedStages(const Path& folder) {
  const Path file = folder / kRecipeName;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  Recipe recipe;
  RETURN_IF_ERROR(ParseText(text, file.string(), recipe));
  std::vector<Path> stages;
  for (const Recipe::Stage& stage : recipe.stage()) {
    if (MetricsReader(folder / stage.name()).Read(/*to_the_end=*/true, [](const LoggedStep&) {})) {
      stages.push_back(folder / stage.name());
    } else {
      LOG(WARNING) << "stage " << stage.name() << " of " << folder.string()
                   << " has logged no step yet, and is left out.";
    }
  }
  if (stages.empty()) return BadInput("no stage of ", folder.string(), " has logged a step. Train it first.");
  return stages;
}

std::string LastParts(const Path& folder, size_t count) {
  const std::vector<std::string> parts =
      absl::StrSplit(std::filesystem::absolute(folder).lexically_normal().string(), '/', absl::SkipEmpty());
  return absl::StrJoin(parts.end() - std::min(count, parts.size()), parts.end(), "/");
}

}  // namespace

absl::StatusOr<std::vector<Path>> SplitFolders(const std::string& list) {
  const std::vector<std::string> pieces = absl::StrSplit(list, ',');
  std::vector<Path> folders;
  for (auto first = pieces.begin(); first != pieces.end();) {
    auto end = pieces.end();
    while (end > first + 1 && !IsFolder(absl::StrJoin(first, end, ","))) --end;
    const std::string name = absl::StrJoin(first, end, ",");
    if (name.empty()) return BadInput("the list '", list, "' has an empty name. Give it as A,B with no spaces.");
    folders.emplace_back(name);
    first = end;
  }
  return folders;
}

bool IsRecipeFolder(const Path& folder) { return Exists(folder / kRecipeName); }

absl::StatusOr<std::vector<Path>> FindRuns(const std::vector<Path>& folders) {
  std::vector<Path> runs;
  for (const Path& folder : folders) {
    std::vector<Path> found = {folder};
    if (IsRecipeFolder(folder)) {
      ASSIGN_OR_RETURN(found, StartedStages(folder));
    }
    for (const Path& run : found) {
      if (std::ranges::any_of(runs, [&](const Path& earlier) { return IsSameFile(earlier, run); }))
        return BadInput("the run ", run.string(), " is in the list twice. Name each run once.");
      runs.push_back(run);
    }
  }
  return runs;
}

std::vector<std::string> ShortNames(const std::vector<Path>& folders) {
  std::vector<std::string> names;
  for (size_t count = 1;; ++count) {
    std::vector<std::string> longer;
    longer.reserve(folders.size());
    for (const Path& folder : folders) longer.push_back(LastParts(folder, count));
    const bool are_distinct = std::set(longer.begin(), longer.end()).size() == longer.size();
    if (are_distinct || longer == names) return longer;
    names = std::move(longer);
  }
}

absl::Status ReadAllMetrics(const Path& run_folder, const std::function<void(const LoggedStep&)>& visit) {
  if (MetricsReader(run_folder).Read(/*to_the_end=*/true, visit)) return absl::OkStatus();
  return BadInput(run_folder.string(),
                  " has no metrics.jsonl with a step in it. Give the --output_dir of a run or of a recipe.");
}

}  // namespace dalle2
