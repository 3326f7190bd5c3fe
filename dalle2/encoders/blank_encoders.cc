#include "dalle2/encoders/blank_encoders.h"

#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/compat/clip_files.h"
#include "dalle2/config/fields.h"
#include "dalle2/encoders/encoders.h"
#include "dalle2/encoders/frozen_dinov2.h"
#include "dalle2/encoders/stored_outputs.h"
#include "dalle2/families/clip/clip_run.h"
#include "dalle2/families/registry.h"
#include "dalle2/families/vae/vae_run.h"
#include "dalle2/model/clip/towers.h"
#include "dalle2/nn/autocast.h"

namespace dalle2 {
namespace {

// Runs an encoder on that many blank samples. The first call allocates its weights.
using BlankRun = std::function<void(int64_t samples, const Executor::Options& options)>;
using MakeBlankRun = std::function<BlankRun()>;

void AllocateOnce(const NamedParameter& named, at::Device device, at::ScalarType matrix_type) {
  Parameter& parameter = *named.parameter;
  const at::ScalarType type = parameter.shape.size() > 1 ? matrix_type : at::kFloat;
  if (!parameter.value.defined()) parameter.value = at::empty(parameter.shape, at::TensorOptions(device).dtype(type));
}

at::Tensor BlankTokens(int64_t samples, int64_t length, at::Device device) {
  return at::empty({samples, length}, at::TensorOptions(device).dtype(at::kLong));
}

// Of a stage of the recipe, or of a run on disk.
absl::StatusOr<Config> ConfigOfModel(std::string_view name, const Recipe& recipe) {
  if (absl::ConsumePrefix(&name, "stage:")) {
    const auto stage = std::ranges::find(recipe.stage(), name, &Recipe::Stage::name);
    if (stage == recipe.stage().end()) return BadInput("there is no such stage.");
    return stage->config();
  }
  ASSIGN_OR_RETURN(const Path checkpoint, FindCheckpoint(name));
  ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(checkpoint));
  return manifest.config();
}

absl::StatusOr<StoredClip> SizesOfClip(EncoderConfig encoder, const Recipe& recipe) {
  if (const absl::StatusOr<Config> own = ConfigOfModel(encoder.clip(), recipe); own.ok()) return ClipOfConfig(*own);
  if (std::optional<StoredClip> known = SizesOfKnownClip(absl::StripPrefix(encoder.clip(), "hf-hub:"))) return *known;
  encoder.set_offline(true);
  ASSIGN_OR_RETURN(const Path folder, FrozenClip::Fetch(encoder, ""));
  return ReadClipConfig(folder);
}

absl::StatusOr<MakeBlankRun> BlankClip(const Config& config, const Recipe& recipe, std::vector<absl::Status>& faults) {
  ASSIGN_OR_RETURN(const StoredClip stored, SizesOfClip(config.encoder(), recipe));
  RETURN_IF_ERROR(CheckBounds(stored.config));
  ASSIGN_OR_RETURN(const ClipConfig clip, ResolveClip(stored.config, stored.image_size));
  const SampleSpec spec = MakeFamily(config)->Inputs().sample;
  if (const absl::Status fits = FrozenClip::CheckFits(clip, spec); !fits.ok()) faults.push_back(fits);
  const bool sees_images = spec.image_embed_dim > 0 && config.data().image_embeddings_url().empty();
  const bool reads_text = spec.text_embed_dim > 0 || spec.text_encoding_dim > 0;
  return [=, size = stored.image_size]() -> BlankRun {
    Network towers;
    if (sees_images) AddImageTower(clip, size, towers);
    if (reads_text) AddTextTower(clip, /*with_encodings=*/true, towers);
    return [=](int64_t samples, const Executor::Options& options) {
      for (const NamedParameter& named : towers.Parameters())
        AllocateOnce(named, options.device, FrozenClip::TypeOf(named.name, options.precision));
      TensorMap inputs = {{"tokens", BlankTokens(samples, clip.text().context_length(), options.device)}};
      if (sees_images) inputs["image"] = at::empty({samples, 3, size, size}, options.device);
      Infer(towers, inputs, Rng(0, options.device), options);
    };
  };
}

absl::StatusOr<MakeBlankRun> BlankT5(const Config& config) {
  ASSIGN_OR_RETURN(const T5Shape shape, FrozenT5::ShapeOf(config.encoder()));
  return [shape, length = MakeFamily(config)->Inputs().sample.context_length]() -> BlankRun {
    return [t5 = BuildT5(shape), length](int64_t samples, Executor::Options options) {
      if (options.precision == at::kHalf) options.precision = at::kFloat;
      for (const NamedParameter& named : t5.Parameters()) AllocateOnce(named, options.device, options.precision);
      Infer(t5, {{"tokens", BlankTokens(samples, length, options.device)}}, Rng(0, options.device), options);
    };
  };
}

using MakeVaeModel = std::function<std::unique_ptr<Vae>()>;

absl::StatusOr<MakeVaeModel> VaeWithoutWeights(const EncoderConfig& encoder, const Recipe& recipe) {
  ASSIGN_OR_RETURN(const std::optional<AutoencoderKlConfig> sizes, FrozenVae::SizesOf(encoder));
  if (sizes) return [sizes = *sizes] { return std::make_unique<AutoencoderKl>(sizes); };
  const absl::StatusOr<Config> own = ConfigOfModel(encoder.vae(), recipe);
  RETURN_IF_ERROR(At("encoder.vae", own.status()));
  RETURN_IF_ERROR(VaeOfConfig(*own).status());
  return [config = *own] { return VaeOfConfig(config).value(); };
}

absl::StatusOr<MakeBlankRun> BlankVae(const Config& config, const Recipe& recipe, std::vector<absl::Status>& faults) {
  ASSIGN_OR_RETURN(const MakeVaeModel make, VaeWithoutWeights(config.encoder(), recipe));
  if (const absl::Status fits = FrozenVae::CheckFits(make()->shape(), *MakeFamily(config)); !fits.ok())
    faults.push_back(fits);
  // With stored latents it only decodes the grids.
  const bool encodes = !StoresLatents(config.data());
  return [make, encodes, size = config.data().image_size()]() -> BlankRun {
    const std::shared_ptr<Vae> vae = make();
    return [vae, encodes, size](int64_t samples, const Executor::Options& options) {
      for (const NamedParameter& named : vae->Parameters()) AllocateOnce(named, options.device, at::kFloat);
      if (!encodes) return;
      if (options.precision == at::kBFloat16) vae->SetEncoderPrecision(options.precision);
      const at::NoGradGuard no_grad;
      const at::Tensor images = at::empty({samples, vae->shape().channels, size, size}, options.device);
      if (vae->shape().tokens == 0) {
        vae->PosteriorOf(images);
      } else {
        vae->Tokenize(images);
      }
    };
  };
}

absl::StatusOr<MakeBlankRun> BlankDinov2(const Config& config, const RepaConfig& repa,
                                         std::vector<absl::Status>& faults) {
  ASSIGN_OR_RETURN(const Dinov2Shape shape, FrozenDinov2::ShapeOf(config.encoder()));
  if (const absl::Status fits = FrozenDinov2::CheckFits(shape, repa); !fits.ok()) faults.push_back(fits);
  const int64_t side = std::max<int64_t>(repa.image_size() / shape.patch, 1);
  return [shape, side, size = config.data().image_size()]() -> BlankRun {
    return [dinov2 = std::make_shared<Dinov2>(shape), side, size](int64_t samples, const Executor::Options& options) {
      for (const NamedParameter& named : dinov2->Parameters()) AllocateOnce(named, options.device, at::kFloat);
      const at::NoGradGuard no_grad;
      const AutocastScope autocast(options.device, options.precision);
      dinov2->PatchFeatures(at::empty({samples, 3, size, size}, options.device), side, side);
    };
  };
}

}  // namespace

BlankEncoders BlankEncoders::Of(const Config& config, const Recipe& recipe) {
  BlankEncoders encoders;
  std::vector<MakeBlankRun> makers;
  const auto add = [&](const char* key, const absl::StatusOr<MakeBlankRun>& maker) {
    (maker.ok() ? encoders.counted : encoders.unknown).emplace_back(key);
    if (maker.ok()) makers.push_back(*maker);
    if (!maker.ok()) encoders.faults.push_back(maker.status());
  };
  const EncoderConfig used = EncodersInUse(*MakeFamily(config));
  if (!used.clip().empty()) add("encoder.clip", BlankClip(config, recipe, encoders.faults));
  if (!used.t5().empty() && !StoresText(config.data())) add("encoder.t5", BlankT5(config));
  if (!used.vae().empty() && (!StoresLatents(config.data()) || GeneratesWhileTraining(config)))
    add("encoder.vae", BlankVae(config, recipe, encoders.faults));
  if (const std::optional<RepaConfig> repa = MakeFamily(config)->Inputs().repa)
    add("encoder.dinov2", BlankDinov2(config, *repa, encoders.faults));
  encoders.make = [makers]() -> Encoder {
    std::vector<BlankRun> runs(makers.size());
    std::ranges::transform(makers, runs.begin(), [](const MakeBlankRun& make) { return make(); });
    return [runs](TensorMap batch, const Executor::Options& options) {
      for (const BlankRun& run : runs) run(batch.begin()->second.size(0), options);
      return batch;
    };
  };
  return encoders;
}

}  // namespace dalle2
