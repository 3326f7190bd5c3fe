#include "dalle2/conversion/export_files.h"

#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/clip_files.h"
#include "dalle2/io/formats/model_files.h"
#include "dalle2/io/formats/safetensors.h"

namespace dalle2 {
namespace {

// Of a model that is a file or a folder, the files that are read.
std::vector<Path> FilesOf(const Path& model) {
  const absl::StatusOr<std::vector<std::string>> listed = ListFolder(model);
  if (!listed.ok()) return {model};
  const std::set<std::string> names(listed->begin(), listed->end());
  std::vector<std::string> read = names.contains("manifest.textproto") ? *listed : ChooseClipFiles(names);
  std::ranges::copy(ChooseWeightFiles(names), std::back_inserter(read));
  std::vector<Path> files;
  std::ranges::transform(read, std::back_inserter(files), [&](const std::string& name) { return model / name; });
  return files;
}

bool HoldsJson(const Path& file, const Json& json) {
  const absl::StatusOr<std::string> text = ReadFile(file);
  return text.ok() && Json::parse(*text, nullptr, /*allow_exceptions=*/false) == json;
}

bool WasExportedWith(const Path& weights, const Path& file) {
  const absl::StatusOr<SafetensorsFile> earlier = OpenSafetensors(weights);
  if (!earlier.ok() || !earlier->metadata.contains("config")) return false;
  const absl::StatusOr<Json> config = ParseJson(earlier->metadata.at("config"));
  return config.ok() && HoldsJson(file, *config);
}

}  // namespace

absl::Status CheckNotAnInput(const Path& out, const std::vector<Path>& inputs) {
  if (IsFolder(out)) return BadInput("--out is a folder. Give the name of a file.");
  if (Exists(out.parent_path() / "manifest.textproto"))
    return BadInput("--out is inside a checkpoint. Write it elsewhere.");
  for (const char* config : {"config.json", "open_clip_config.json"}) {
    if (Exists(out) && Exists(out.parent_path() / config) &&
        (out.filename() == "model.safetensors" || out.filename() == "open_clip_model.safetensors"))
      return BadInput("--out would write over the weights of the pretrained model in that folder. Give another name.");
  }
  for (const Path& input : inputs) {
    for (const Path& file : FilesOf(input)) {
      if (IsSameFile(out, file))
        return BadInput("--out would write over ", file.string(), ", which this model needs. Give another name.");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Path> ChooseConfigFile(const Path& weights, const Json& config) {
  const auto is_free = [&](const Path& file) {
    return !Exists(file) || HoldsJson(file, config) || WasExportedWith(weights, file);
  };
  Path usual = Path(weights).replace_extension(".json");
  if (is_free(usual)) return usual;
  Path other = Path(weights).replace_extension(".python.json");
  if (!is_free(other)) {
    return BadInput(usual.string(), " and ", other.string(),
                    " hold something else than this model's config. Move one of them, or give another --out.");
  }
  LOG(WARNING) << usual.string() << " holds something else and is left as it is, so Python's config is in "
               << other.string() << ". Load that one, or give another --out.";
  return other;
}

}  // namespace dalle2
