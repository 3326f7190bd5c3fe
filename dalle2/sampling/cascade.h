// Checkpoints that were trained apart, put in the order in which they run: a prior, a base model, its upsamplers.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/encoders/encoders.h"
#include "dalle2/families/registry.h"

namespace dalle2 {

struct Cascade {
  struct Stage {
    std::shared_ptr<const Family> family() const { return MakeFamily(config); }
    SamplingTraits traits() const { return family()->Traits(); }
    int from_size() const { return traits().from_size; }
    int size() const { return config.data().image_size(); }

    Path folder;
    int64_t step;
    Config config;
    std::vector<FrozenModel> frozen;
  };

  // `list` is as FindCheckpoints takes it. Of two checkpoints for one place, the later one counts. It is an error if
  // they read text differently, or if an upsampler takes another size than the stage before draws.
  static absl::StatusOr<Cascade> Open(const std::string& list);
  static absl::StatusOr<Cascade> OpenCheckpoints(const std::vector<Path>& folders);

  // The prior, then the decoders.
  std::vector<Stage*> stages();

  // The frozen models that the stages were trained with: what reads text and CLIP's images for all, and a stage's own
  // VAE, if it has one. `given` may say where they are now, and is refused if it names others.
  absl::StatusOr<Encoders> LoadTextEncoders(const EncoderConfig& given, const SampleSpec& spec) const;
  absl::StatusOr<std::shared_ptr<const FrozenVae>> LoadVae(const Stage& stage, const EncoderConfig& given) const;
  // The stage's encoder section, with an absolute path for each frozen model that is a file, a folder or a stage.
  EncoderConfig EncodersOf(const Stage& stage) const;
  // The name or the folder of the CLIP that the stages were trained with, as far as it is known. Otherwise "".
  std::string NameOfClip() const;
  // Any CLIP that `given`, the cascade or a stage's config names.
  absl::StatusOr<std::shared_ptr<const FrozenClip>> LoadAnyClip(const EncoderConfig& given) const;

  std::optional<Stage> clip;
  std::optional<Stage> vae;
  std::optional<Stage> prior;
  std::vector<Stage> decoders;  // All that generate images, from small to large. They are of one family.
};

}  // namespace dalle2
