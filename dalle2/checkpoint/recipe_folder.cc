#include "dalle2/checkpoint/recipe_folder.h"

#include "absl/strings/str_split.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {

absl::Status WriteRecipe(const Path& folder, Recipe recipe) {
  if (Exists(folder / "resolved_config.textproto"))
    return BadInput(folder.string(), " holds a single run, and the config is a recipe. Give another --output_dir.");
  RETURN_IF_ERROR(At("--output_dir", MakeFolders(folder)));
  RewriteUrls(recipe, WithoutCredentials);
  // Each stage may be a job of its own.
  const absl::StatusOr<File> lock = WaitForLock(folder / ".recipe.lock");
  return WriteFileAtomically(folder / kRecipeName, PrintText(recipe));
}

absl::StatusOr<std::vector<Path>> FindCheckpoints(const std::string& list) {
  std::vector<Path> found;
  for (const std::string_view name : absl::StrSplit(list, absl::MaxSplits(',', Exists(list) ? 0 : INT_MAX))) {
    const Path file = Path(name) / kRecipeName;
    if (!Exists(file)) {
      ASSIGN_OR_RETURN(found.emplace_back(), FindCheckpoint(name));
      continue;
    }
    ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
    Recipe recipe;
    RETURN_IF_ERROR(ParseText(text, file.string(), recipe));
    for (const Recipe::Stage& stage : recipe.stage()) {
      const absl::StatusOr<Path> checkpoint = FindCheckpoint(Path(name) / stage.name());
      if (checkpoint.ok()) found.push_back(*checkpoint);
      LOG_IF(WARNING, !checkpoint.ok()) << "stage " << stage.name() << " of " << name
                                        << " has no checkpoint yet, and is left out.";
    }
  }
  if (found.empty()) return BadInput(list, " holds no checkpoint. Train it first.");
  return found;
}

}  // namespace dalle2
