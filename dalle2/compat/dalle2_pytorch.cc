#include "dalle2/compat/dalle2_pytorch.h"

#include "absl/strings/strip.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/pickled_json.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/fields.h"

namespace dalle2 {

void NameOldNorms(const Version& version, const Shapes& shapes, PythonNames& names) {
  if (version >= Version{0, 16, 0}) return;
  std::set<std::string> gains;
  for (const auto& [name, shape] : shapes) {
    if (name.ends_with(".g") && shape.size() == 1) gains.insert(name);
  }
  names.key = [gains, key = names.key](const std::string& name) {
    return gains.contains(name) ? absl::StrCat(absl::StripSuffix(key(name), "g"), "gamma") : key(name);
  };
  names.ignores = [](std::string_view key) { return key.ends_with(".beta"); };
}

absl::StatusOr<Json> StoredTrainingConfig(const TorchFile& file, const std::string& model,
                                          std::vector<std::string>& notes) {
  ASSIGN_OR_RETURN(Json json, ConfigAsJson(file.root()["config"]));
  if (!json.is_object() || !json.contains(model)) return Json();
  if (json.erase("tracker") > 0) notes.emplace_back("tracker, in the file's own config, is left out.");
  json.erase("load");
  return json;
}

void ClearIfNewer(const Version& version, const Version& since, std::string_view key, Config& config,
                  std::vector<std::string>& notes) {
  if (version >= since) return;
  Config cleared = config;
  CHECK(SetField(key, "", cleared).ok()) << key;
  if (Differences(config, cleared).empty()) return;
  config = cleared;
  notes.push_back(absl::StrCat(key, " has no effect, as in DALLE2-pytorch before ", since.ToString(), "."));
}

}  // namespace dalle2
