#include "dalle2/cli/load_config.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/cli/built_in_files.h"
#include "dalle2/compat/decoder_json.h"
#include "dalle2/config/fields.h"

namespace dalle2 {

absl::StatusOr<std::string> ReadConfigText(const Path& file) {
  if (const auto built_in = BuiltInFiles().find(file); built_in != BuiltInFiles().end() && !Exists(file)) {
    return std::string(built_in->second);
  }
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  if (absl::StrContains(text, '\0')) {
    return BadInput(file.string(),
                    " is not UTF-8 text. If an editor saved it as UTF-16 or \"Unicode\", save it as UTF-8.");
  }
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

absl::StatusOr<Config> LoadConfig(const Path& file, const std::vector<std::string>& overrides,
                                  std::vector<std::string>& notes) {
  const std::string demo = absl::StrCat("configs/", kDemoName, ".textproto");
  const absl::StatusOr<std::string> text = file.empty() ? std::string(BuiltInFiles().at(demo)) : ReadConfigText(file);
  RETURN_IF_ERROR(At("--config", text.status()));
  Config config;
  if (absl::StripLeadingAsciiWhitespace(*text).starts_with('{') || file.extension() == ".json") {
    absl::StatusOr<Config> translated = TranslateDecoderJson(*text, notes);
    RETURN_IF_ERROR(At(file.string(), translated.status()));
    config = *std::move(translated);
  } else {
    RETURN_IF_ERROR(ParseText(*text, file.string(), config));
  }
  const TrainConfig before = config.train();
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  // Each of these pairs says one thing in two ways. The one that the command line gives wins.
  TrainConfig& train = *config.mutable_train();
  if (train.has_epochs() && train.epochs() != before.epochs() && train.steps() == before.steps()) train.clear_steps();
  if (train.has_batch_size_per_rank() && train.batch_size_per_rank() != before.batch_size_per_rank() &&
      train.global_batch_size() == before.global_batch_size()) {
    train.clear_global_batch_size();
  }
  return config;
}

Path DefaultRunFolder(const Path& file) { return Path("runs") / (file.empty() ? Path(kDemoName) : file.stem()); }

}  // namespace dalle2
