#include "dalle2/families/decoder/decoder_format.h"

#include "dalle2/base/status.h"
#include "dalle2/compat/dalle2_pytorch.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/decoder/decoder_json.h"
#include "dalle2/families/decoder/decoder_versions.h"
#include "dalle2/model/unet/decoder.h"

namespace dalle2 {

void DecoderFormat::Describe(const Task& task, ModelLayout& layout) const {
  const DiffusionProcess& process = static_cast<const Decoder&>(*task.objective).process();
  for (int t = 0; t < process.config().timesteps(); ++t) layout.alpha_bar.push_back(process.alpha_bar(t));
}

// It takes a file with no decoder too, so that the error says what the file lacks.
bool DecoderFormat::RecognizesJson(const Json& json) const {
  return !json.contains("prior") && !json.contains("imagen");
}

absl::StatusOr<Recipe> DecoderFormat::ReadJson(const Json& json, std::vector<std::string>& notes) const {
  return TranslateDecoderJson(json, notes);
}

void DecoderFormat::AddOldDefaults(const Version& version, Json& json) const { AddDecoderDefaults(version, json); }

int64_t DecoderFormat::CountNetworks(const TorchFile& file) const { return CountUnets(file); }

bool DecoderFormat::HoldsStage(const TorchFile& file, int64_t stage) const {
  return std::ranges::count(UnetPlaces(file), stage) > 0;
}

absl::StatusOr<Json> DecoderFormat::StoredConfig(const TorchFile& file, std::vector<std::string>& notes) const {
  return StoredTrainingConfig(file, "decoder", notes);
}

Versions DecoderFormat::versions() const { return DecoderVersions(); }

absl::Status DecoderFormat::AdaptTo(const Version& version, Config& config, std::vector<std::string>& notes) const {
  AdaptDecoder(version, config, notes);
  return absl::OkStatus();
}

absl::StatusOr<Imported> DecoderFormat::ImportWithConfig(const NetworkRequest& request) const {
  const DecoderConfig& decoder = request.layout.config.decoder();
  if (decoder.has_latent())
    return BadInput("DALLE2-pytorch's own VAE is not supported, so its latent stages cannot be imported.");
  return ImportNetwork(request.file, request.layout, DecoderNames(request.version, request.layout, request.stage));
}

}  // namespace dalle2
