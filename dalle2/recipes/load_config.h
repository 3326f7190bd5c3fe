#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

inline constexpr std::string_view kDemoName = "demo_dalle2";

// The text of a config file. If there is no such file, it may be a built-in one: NAME, or configs/NAME.textproto.
absl::StatusOr<std::string> ReadConfigText(const Path& file);
// The same for a site profile, of those in configs/sites.
absl::StatusOr<std::string> ReadSiteText(const Path& file);

// Reads Protobuf text or a DALLE2-pytorch JSON config, known by its content, and applies the overrides. An empty path
// is the demo. Each stage's config is whole, and a single config is one stage with no name. Adds a line to `notes` for
// each JSON key that has no effect.
absl::StatusOr<Recipe> LoadRecipe(const Path& file, const std::vector<std::string>& overrides,
                                  std::vector<std::string>& notes);

// The same for JSON that has been parsed.
absl::StatusOr<Recipe> RecipeFromJson(const Json& json, std::vector<std::string>& notes);

// "key=value" sets each stage that it fits: one under decoder, prior or clip those with that model, and any other all.
// "NAME:key=value" sets only that stage.
absl::Status OverrideStages(const std::vector<std::string>& overrides, Recipe& recipe);

inline bool IsSingleConfig(const Recipe& recipe) { return recipe.stage(0).name().empty(); }

// The stage of that name, or with no name all that are not skipped.
absl::StatusOr<std::vector<Recipe::Stage>> StagesToRun(const Recipe& recipe, const std::string& name);

// The one config that a command without stages works on. With no file it is empty but for the overrides. It logs the
// notes.
absl::StatusOr<Config> LoadOneConfig(const Path& file, const std::string& stage,
                                     const std::vector<std::string>& overrides);

// Where a run goes if the user does not say: runs/NAME, after the config.
Path DefaultRunFolder(const Path& file);

}  // namespace dalle2
