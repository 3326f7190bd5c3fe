// A model family, such as DALL-E 2's decoder or Imagen. This is all that the rest of the program knows of one:
// training, sampling, evaluation and conversion never ask which family they have.
//
// To add a family, give it a message in Config's `model`, implement this class under families/NAME, and add one line to
// the switch in registry.cc. docs/development.md has the steps.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/diffusion/sample_options.h"
#include "dalle2/model/vae/vae.h"
#include "dalle2/training/task.h"

namespace dalle2 {

class PythonFormat;

// What a model reads.
struct ModelInputs {
  SampleSpec sample;  // Of each sample of the data.
  // The keys of the config's encoder section that it uses.
  bool clip = false;
  bool t5 = false;
  bool vae = false;
  bool tokenizer = false;
  int t5_tokens = 256;               // The length at which `embed` stores T5's encodings for it.
  std::string_view t5_dim_key = {};  // The key of the config that must be T5's width.
  // A model of latents sets `vae`, and the sample's latent_channels and latent_stride. Its latents are multiplied by
  // this, on top of the VAE's own scaling.
  double latent_scale = 1;
  // If set, training batches have DINOv2's features, and MakeModel must call AddRepa of families/repa.h.
  std::optional<RepaConfig> repa = {};
};

// What a model's checkpoint is to `sample`, which runs checkpoints as the stages of a cascade.
struct SamplingTraits {
  enum class Role {
    kClip,            // It embeds text and images for the other stages.
    kAutoencoder,     // It turns the other stages' tokens or latents into images.
    kPrior,           // It generates the image embedding that the next stage reads.
    kImageGenerator,  // A base model or an upsampler.
  };

  // Whether the evaluate section's metrics apply. An autoencoder's images are its reconstructions.
  bool makes_images() const { return role == Role::kAutoencoder || role == Role::kImageGenerator; }

  Role role = Role::kImageGenerator;
  int from_size = 0;           // The image size that an upsampler enlarges, and 0 for any other model.
  bool follows_prior = false;  // It may come after a prior.
  bool is_diffusion = false;   // It has denoising steps, and starts from noise.
  bool can_be_guided = false;  // Classifier-free guidance has a condition to drop.
  double cond_scale = 1;       // The config's guidance scale. 1 is no guidance.
  // If not 0, it generates that many candidates for each image, and a CLIP picks the nearest to the prompt.
  int clip_candidates = 0;
};

// A network, and the sampling loop around it.
struct Generator {
  Network network;
  // Gives a result for each sample of the batch: an image embedding, an image, or what Family::Decode makes one of.
  std::function<at::Tensor(const TensorMap& batch, const Rng& rng, const InferFn& infer)> generate;
  int64_t steps = 0;  // The denoising steps of an image model's sampler, from pure noise.
};

// A family with one config. The config need not be valid: MakeTask and MakeGenerator check it.
class Family {
 public:
  explicit Family(Config config) : config_(std::move(config)) {}
  virtual ~Family() = default;

  const Config& config() const { return config_; }
  // That of its section in the config, such as "decoder". It is "" if the config has no model.
  std::string name() const;

  // Training. Call MakeTask of make_task.h, which adds the data and the checks that all families share.

  virtual ModelInputs Inputs() const = 0;
  // The network, the objective and what validation measures, with the model's defaults written into the task's config.
  virtual absl::StatusOr<Task> MakeModel(at::Device device) const = 0;

  // For a model that uses a frozen VAE or its own tokenizer. An error says which key to set.

  virtual absl::Status CheckVae(const Vae::Shape& /*shape*/) const { return absl::OkStatus(); }
  virtual absl::Status CheckTokenizer(const Tokenizer& /*tokenizer*/) const { return absl::OkStatus(); }
  // Adds what the model reads in place of the batch's images. By default that is their latents if it asks for
  // those, and otherwise their tokens. It is not called for a batch whose latents were stored.
  virtual void Encode(const Vae& vae, TensorMap& batch) const;
  // From what the model generates to images in [0, 1].
  virtual at::Tensor Decode(const Vae& vae, const at::Tensor& generated) const;

  // Sampling.

  virtual SamplingTraits Traits() const = 0;
  virtual absl::StatusOr<Generator> MakeGenerator(at::Device device, const SampleOptions& options) const;
  // Of the noise that a diffusion model starts one sample from.
  virtual std::vector<int64_t> NoiseShape(const SampleOptions& /*options*/) const { return {}; }
  // It can generate any image whose sides are multiples of this. 0 if it has only the size that it was trained on.
  virtual absl::StatusOr<int64_t> SideMultiple() const { return 0; }
  // `overridden` is the config after some of its keys that are marked for_sample were set. Setting a key turns its
  // section on, and this undoes or refuses that where the model was trained without the section.
  virtual absl::Status SettleSamplingKeys(Config& /*overridden*/) const { return absl::OkStatus(); }

  // Conversion: the Python trainer's configs and weights.

  // The result lives as long as the program.
  virtual const PythonFormat& Python() const;

 private:
  Config config_;
};

// A batch of zeros with the shapes that `spec` has after encoding. It is the default of Task::blank_batch.
TensorMap BlankBatch(const SampleSpec& spec, int64_t size, int64_t samples);

// The config's encoder section, less what the model has no use for.
EncoderConfig EncodersInUse(const Family& family);

}  // namespace dalle2
