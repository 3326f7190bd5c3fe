#include "dalle2/families/imagen/imagen_format.h"

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/unet_weights.h"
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

absl::StatusOr<Recipe> ImagenFormat::ReadJson(const Json& /*json*/, std::vector<std::string>& /*notes*/) const {
  return BadInput(
      "it is a config of imagen-pytorch, and those are not read. Write its values in our `imagen` section, "
      "as docs/imagen.md shows.");
}

int64_t ImagenFormat::CountNetworks(const TorchFile& file) const { return CountUnets(file); }

Versions ImagenFormat::versions() const { return {"imagen-pytorch", {{2, 1, 0}}, {2, 1, 0}, {2, 1, 0}}; }

absl::StatusOr<Imported> ImagenFormat::ImportWithConfig(const NetworkRequest& request) const {
  const auto& [file, layout, stage, version] = request;
  const std::vector<int64_t> places = UnetPlaces(file);
  const int64_t place = stage < std::ssize(places) ? places[stage] : stage;
  if (place > 0 && !layout.config.imagen().has_upsampler())
    return BadInput("its base U-Net is a NullUnet. Give a config of its upsamplers alone.");
  return ImportNetwork(file, layout, ImagenNames(layout, place));
}

}  // namespace dalle2
