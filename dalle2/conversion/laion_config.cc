#include "dalle2/conversion/laion_config.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/compat/shared_json.h"

namespace dalle2 {
namespace {

// "" if the key is absent.
std::string ReadText(JsonSection& section, const std::string& key) {
  const Json& value = section.Take(key);
  if (value.is_string()) return value;
  if (!value.is_null()) section.Refuse(key, "must be a string.");
  return "";
}

// Configs are passed around, so no text of theirs may become a pipe: command.
Url ReadWebAddress(JsonSection& file, const std::string& key) {
  const std::string text = ReadText(file, key);
  if (text.empty()) return {};
  if (text.starts_with("https://") || text.starts_with("http://")) {
    if (const absl::StatusOr<Url> url = Url::Parse(text); url.ok()) return *url;
  }
  file.Refuse(
      key, "must be a URL that starts with https:// or http://. For a file on this machine, set load_type to local.");
  return {};
}

LaionFile ReadFileSection(JsonSection& source, const std::string& source_key, const std::string& key) {
  LaionFile result = {.key = absl::StrCat(source_key, ".", key)};
  if (source.Take(key).is_null()) source.Refuse(key, "is missing. Give its load_type and its path.");
  JsonSection file = source.Section(key);
  const Json& type = file.Take("load_type");
  if (type != "local" && type != "url") file.Refuse("load_type", "must be local or url.");
  if (ReadText(file, "path").empty()) file.Refuse("path", "is missing. Give the file's path or its URL.");
  if (type == "url") {
    result.url = ReadWebAddress(file, "path");
    result.checksum = ReadWebAddress(file, "checksum_file_path");
    const std::string folder = ReadText(file, "cache_dir");
    const std::string name = ReadText(file, "filename_override");
    if (folder.empty()) {
      for (const auto* unused : {"filename_override", "checksum_file_path"})
        file.NoEffect(unused, "it is for the copy in cache_dir, and there is no cache_dir.");
    } else {
      result.copy = Path(folder) / (name.empty() ? result.url.name() : name);
    }
  } else {
    result.url = Url(Path(ReadText(file, "path")));
    for (const auto* unused : {"cache_dir", "filename_override", "checksum_file_path"})
      file.NoEffect(unused, "the file is local.");
  }
  file.Finish();
  return result;
}

LaionSource ReadFiles(JsonSection& section, const std::string& key) {
  LaionSource source = {.key = key, .model = ReadFileSection(section, key, "load_model_from")};
  if (!section.Take("load_config_from").is_null()) source.config = ReadFileSection(section, key, "load_config_from");
  return source;
}

void ReadSampling(JsonSection& section, const Json& cond_scale, const Json& steps, LaionStage& stage) {
  if (cond_scale.is_number()) {
    stage.cond_scale = cond_scale;
  } else if (!cond_scale.is_null()) {
    section.Refuse("default_cond_scale", "must be a number for each network.");
  }
  if (steps.is_null()) return;
  stage.steps = section.Integer("default_sample_timesteps", steps, 1);
  if (stage.steps == 0) section.Refuse("default_sample_timesteps", "must be at least 1.");
}

LaionSource ReadPrior(JsonSection section) {
  LaionSource source = ReadFiles(section, "prior");
  ReadSampling(section, section.Take("default_cond_scale"), section.Take("default_sample_timesteps"),
               source.stages.emplace_back());
  section.Finish();
  return source;
}

// The value for one of a source's `count` U-Nets. Null if the key is absent.
Json TakeForUnet(JsonSection& section, const std::string& key, size_t index, size_t count) {
  const Json& values = section.Take(key);
  if (values.is_array() && values.size() == count) return values[index];
  if (!values.is_null()) section.Refuse(key, "must be a list with a value for each of unet_numbers.");
  return {};
}

LaionSource ReadUnetSource(const Json& json, const std::string& key, Translation& out) {
  JsonSection section(json, key, out);
  LaionSource source = ReadFiles(section, key);
  Json numbers = section.Take("unet_numbers");
  if (!numbers.is_array() || numbers.empty()) {
    section.Refuse("unet_numbers", "must list the U-Nets to take from the file, such as [1].");
    numbers = Json::array({1});
  }
  for (size_t i = 0; i < numbers.size(); ++i) {
    LaionStage& stage = source.stages.emplace_back();
    stage.unet_number = section.Integer("unet_numbers", numbers[i], 0);
    ReadSampling(section, TakeForUnet(section, "default_cond_scale", i, numbers.size()),
                 TakeForUnet(section, "default_sample_timesteps", i, numbers.size()), stage);
  }
  section.Finish();
  return source;
}

void ReadDecoder(JsonSection section, Translation& out, LaionConfig& config) {
  section.NoEffect("final_unet_number", "it is the largest of unet_numbers, as in dalle2-laion.");
  const Json& sources = section.Take("unet_sources");
  section.Finish();
  if (!sources.is_array() || sources.empty())
    return section.Refuse("unet_sources", "must be a list of at least one file.");
  std::vector<int64_t> numbers;
  for (size_t i = 0; i < sources.size(); ++i) {
    config.sources.push_back(ReadUnetSource(sources[i], absl::StrCat("decoder.unet_sources[", i, "]"), out));
    for (const LaionStage& stage : config.sources.back().stages) numbers.push_back(stage.unet_number);
  }
  std::ranges::sort(numbers);
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (numbers[i] == i + 1) continue;
    return section.Refuse("unet_sources", absl::StrCat("has the unet_numbers ", absl::StrJoin(numbers, ", "),
                                                       ". They must count from 1, with no gap and none twice."));
  }
}

LaionFile OnHub(std::string_view model, std::string_view path) {
  return {.key = std::string(kLaionName),
          .url = Url::Parse(absl::StrCat("https://huggingface.co/", model, "/resolve/main/", path)).value()};
}

}  // namespace

std::string LaionStage::name() const { return unet_number == 0 ? "prior" : absl::StrCat("unet", unet_number); }

absl::StatusOr<LaionConfig> LaionConfig::Parse(std::string_view json, std::vector<std::string>& notes) {
  ASSIGN_OR_RETURN(const Json parsed, ParseJson(json));
  const bool is_for_training =
      parsed.contains(Json::json_pointer("/decoder/unets")) || parsed.contains(Json::json_pointer("/prior/net"));
  if (is_for_training || (!parsed.contains("prior") && !parsed.contains("decoder"))) {
    return BadInput(
        "it is not an inference config of dalle2-laion, which has decoder.unet_sources or prior.load_model_from. A "
        "training config goes in --config, and its weights in --from.");
  }
  Translation out;
  JsonSection root(parsed, "", out);
  LaionConfig config;
  if (!root.Take("prior").is_null()) config.sources.push_back(ReadPrior(root.Section("prior")));
  if (!root.Take("decoder").is_null()) ReadDecoder(root.Section("decoder"), out, config);
  if (config.sources.empty()) root.Refuse("prior", "and decoder are both null. Give at least one.");
  TranslateClip(root, out.config);
  config.clip = out.config.encoder().clip();
  root.NoEffect("devices", "`sample` takes a GPU if there is one, and train.device chooses otherwise.");
  root.NoEffect("load_on_cpu", "an import needs no GPU.");
  if (!root.Bool("strict_loading", root.Take("strict_loading"), true))
    root.Note("strict_loading", "has no effect: each U-Net or prior that is taken must fit its config exactly.");
  root.Finish();
  RETURN_IF_ERROR(out.status);
  notes.insert(notes.end(), out.notes.begin(), out.notes.end());
  return config;
}

// The files and the guidance of dalle2-laion's example with an upsampler.
LaionConfig LaionConfig::Published() {
  constexpr std::string_view kUpsamplers = "Veldrovive/upsamplers";
  const std::string key(kLaionName);
  return {.sources = {{.key = key,
                       .model = OnHub(kLaionName, "prior/latest.pth"),
                       .config = OnHub(kLaionName, "prior/prior_config.json"),
                       .stages = {LaionStage()}},
                      {.key = key,
                       .model = OnHub(kLaionName, "decoder/v1.0.2/latest.pth"),
                       .stages = {{.unet_number = 1, .cond_scale = 1.7}}},
                      {.key = key,
                       .model = OnHub(kUpsamplers, "working/latest.pth"),
                       .config = OnHub(kUpsamplers, "working/decoder_config.json"),
                       .stages = {{.unet_number = 2}}}},
          .clip = "ViT-L/14"};
}

}  // namespace dalle2
