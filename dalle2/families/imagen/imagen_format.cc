#include "dalle2/families/imagen/imagen_format.h"

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/imagen/imagen_json.h"
#include "dalle2/families/imagen/trainer_file.h"
#include "dalle2/model/imagen/unet.h"

namespace dalle2 {
namespace {

// The parameters that imagen-pytorch's U-Net has and does not use.
Shapes UnusedInPython(const ImagenConfig& resolved) {
  ImagenConfig whole = resolved;
  whole.mutable_unet()->set_cond_on_text(true);
  const Network network = BuildImagenUnet(whole);
  Shapes all;
  for (const auto& [name, parameter] : network.Parameters()) all[name] = parameter->shape;
  Shapes unused;
  for (const auto& [name, shape] : all) {
    if (!resolved.unet().cond_on_text() && (name.starts_with("null_text_") || name.starts_with("attn_pool.")))
      unused[name] = shape;
    // Linear cross-attention has no use for these.
    for (const char* scale : {"q_scale", "k_scale"}) {
      if (const std::string other = absl::StrReplaceAll(name, {{"null_kv", scale}}); !all.contains(other))
        unused[other] = {shape[1]};
    }
  }
  return unused;
}

}  // namespace

PythonNames ImagenNames(const ModelLayout& layout, int64_t stage) {
  return UnetNames(stage, UnusedInPython(layout.config.imagen()));
}

bool ImagenFormat::RecognizesJson(const Json& json) const { return json.contains("imagen"); }

absl::StatusOr<Recipe> ImagenFormat::ReadJson(const Json& json, std::vector<std::string>& notes) const {
  return TranslateImagenJson(json, notes);
}

int64_t ImagenFormat::CountNetworks(const TorchFile& file) const { return CountUnets(file); }

absl::StatusOr<Json> ImagenFormat::StoredConfig(const TorchFile& file, std::vector<std::string>& notes) const {
  return StoredImagenConfig(file, notes);
}

Versions ImagenFormat::versions() const { return {"imagen-pytorch", {{2, 0, 0}, {2, 1, 0}}, {2, 1, 0}, {2, 1, 0}}; }

absl::Status ImagenFormat::AdaptTo(const Version& version, Config& config, std::vector<std::string>& /*notes*/) const {
  // 2.1.0 began to remove the part of the guidance that is parallel to the prediction.
  if (version < Version{2, 1, 0} && !config.imagen().sampler().has_keep_parallel_frac())
    config.mutable_imagen()->mutable_sampler()->set_keep_parallel_frac(1);
  return absl::OkStatus();
}

absl::StatusOr<Imported> ImagenFormat::ImportWithConfig(const NetworkRequest& request) const {
  const auto& [file, layout, stage, version] = request;
  const std::string& type = file.root()["imagen_type"].text;
  if (!type.empty() && (type == "elucidated") != layout.config.imagen().has_elucidated())
    return BadInput("its imagen_type is ", type,
                    ", and the config's is not. Give its own config, or leave --config out.");
  const std::vector<int64_t> places = UnetPlaces(file);
  const int64_t place = stage < std::ssize(places) ? places[stage] : stage;
  if (place > 0 && !layout.config.imagen().has_upsampler())
    return BadInput("its base U-Net is a NullUnet. Give a config of its upsamplers alone.");
  const PythonNames names = ImagenNames(layout, place);
  ASSIGN_OR_RETURN(Imported imported, ImportNetwork(file, layout, names));
  CompareOptimizers(file.root()[names.optimizer], layout.config.optimizer(), imported.step, imported.notes);
  return imported;
}

bool ImagenFormat::RecognizesWeights(const ImportRequest& request) const {
  return request.file.ok() && std::ranges::any_of(StateDictOf(*request.file).entries, [](const auto& entry) {
           return entry.first->text.starts_with("unets.") && entry.first->text.ends_with(".block1.groupnorm.weight");
         });
}

absl::StatusOr<ImportedRuns> ImagenFormat::Import(const ImportRequest& /*request*/) const {
  return BadInput(
      "it was saved by imagen-pytorch before 2.0.0, whose ResNet blocks have GroupNorm. Later versions and dalle2 have "
      "an RMS norm, so it would generate other images here. Sample with the version that trained it. Or train it on: "
      "in 2.1.0, call ImagenTrainer(imagen, use_ema=False).load(FILE, only_model=True), and import what that trainer "
      "saves.");
}

}  // namespace dalle2
