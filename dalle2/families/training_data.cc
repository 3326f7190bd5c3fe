#include "dalle2/families/training_data.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/loader/dataset.h"
#include "dalle2/encoders/frozen_dinov2.h"
#include "dalle2/encoders/open_data.h"
#include "dalle2/encoders/stored_outputs.h"
#include "dalle2/evaluation/metric_networks.h"
#include "dalle2/families/registry.h"
#include "dalle2/sampling/grid_prompts.h"

namespace dalle2 {
namespace {

absl::StatusOr<std::unique_ptr<Dataset>> OpenDataset(const DataConfig& data, const SampleSpec& spec,
                                                     const std::shared_ptr<Catalog>& catalog, uint64_t seed) {
  ASSIGN_OR_RETURN(Collection collection, Collection::Open(data, spec, catalog));
  return MakeDataset(std::move(collection), seed);
}

absl::Status AddPatchFeatures(const RepaConfig& repa, const EncoderConfig& encoder, TrainingData& training_data) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const FrozenDinov2> dinov2,
                   FrozenDinov2::Load("encoder.dinov2", encoder.dinov2(), encoder));
  RETURN_IF_ERROR(FrozenDinov2::CheckFits(dinov2->shape(), repa));
  training_data.frozen.push_back(dinov2->identity());
  training_data.encode = [encode = training_data.encode, dinov2, size = repa.image_size()](
                             TensorMap batch, const Executor::Options& options) {
    // A batch of prompts has no images.
    if (batch.contains(keys::kImage))
      batch[keys::kPatchFeatures] = dinov2->PatchFeatures(batch.at(keys::kImage), size, options.precision);
    return encode(std::move(batch), options);
  };
  return absl::OkStatus();
}

absl::StatusOr<TrainingData> OpenTrainingData(const std::shared_ptr<const Family>& family, const Path& run_folder,
                                              Communicator& group) {
  const Config& config = family->config();
  const ModelInputs inputs = family->Inputs();
  const SampleSpec& spec = inputs.sample;
  ASSIGN_OR_RETURN(OpenedData opened, OpenData(*family, EncodersInUse(*family), spec, run_folder, group));
  const Encoders& encoders = opened.encoders;
  TrainingData training_data = {.frozen = opened.frozen};
  training_data.encode = [family, encoders, keeps_encodings = spec.text_encoding_dim > 0](
                             TensorMap batch, const Executor::Options& options) {
    batch = encoders.Encode(*family, std::move(batch), options);
    if (!keeps_encodings) batch.erase(keys::kTextEncodings);
    return batch;
  };
  if (inputs.repa) RETURN_IF_ERROR(AddPatchFeatures(*inputs.repa, config.encoder(), training_data));
  const EncoderConfig& named = config.encoder();
  // A recipe may name the later stages' encoders for all of its stages, the autoencoder's too.
  const bool is_autoencoder = family->Traits().role == SamplingTraits::Role::kAutoencoder;
  for (const auto& [key, unused] : {std::pair{"t5", named.has_t5() && !inputs.t5},
                                    {"vae", named.has_vae() && !inputs.vae},
                                    {"dinov2", named.has_dinov2() && !inputs.repa},
                                    {"tokenizer", named.has_tokenizer() && !encoders.tokenizer}})
    LOG_IF(WARNING, unused && !is_autoencoder) << "encoder." << key << " has no effect on this model.";
  training_data.decode = [family, encoders](const at::Tensor& drawn) { return encoders.Decode(*family, drawn); };
  const ReadPlan& given = opened.collection.layouts[0]->read_plan();
  if ((encoders.clip != nullptr || encoders.t5 != nullptr) && (given.always_clip_image || given.always_tokens)) {
    LOG(INFO) << (encoders.t5 == nullptr ? "CLIP" : "T5") << " encodes the "
              << (given.always_clip_image ? "images " : "")
              << (given.always_clip_image && given.always_tokens ? "and the " : "")
              << (given.always_tokens ? "captions " : "") << "as they are read.";
  }
  ASSIGN_OR_RETURN(training_data.extractor, LoadMetricNetworks(config, run_folder));
  training_data.prompt_inputs = [family, encoders, frozen = opened.frozen, run_folder](const Job& job) {
    return GridPromptInputs(*family, encoders, frozen, run_folder, job);
  };
  // Captions take room in the shuffle's windows, so reading them for training too could change its order.
  if (!given.reads_captions()) {
    SampleSpec more = given;
    more.captions = true;
    const DataContext& context = *opened.collection.context;
    training_data.open_captioned =
        std::bind_front(OpenDataset, context.config, more, context.storage.options().catalog, config.seed());
  }
  if (config.evaluate().has_clip_score() && training_data.open_captioned) {
    ASSIGN_OR_RETURN(training_data.captioned, training_data.open_captioned());
  }
  ASSIGN_OR_RETURN(training_data.data, MakeDataset(std::move(opened.collection), config.seed()));
  return training_data;
}

}  // namespace

absl::Status AddTrainingData(const std::shared_ptr<const Family>& family, Task& task) {
  const Config& config = family->config();
  const ModelInputs inputs = family->Inputs();
  const bool stores_latents = inputs.sample.latent_channels > 0 && StoresLatents(config.data());
  if (inputs.vae && config.encoder().vae().empty() && !stores_latents) {
    return BadInput(
        "encoder.vae is not set. Give the folder of a run that trained a VAE, or that `dalle2 convert import` made of "
        "one.",
        inputs.sample.latent_channels > 0 ? " Or give an AutoencoderKL, such as stabilityai/sd-vae-ft-mse." : "");
  }
  if (stores_latents && family->Traits().from_size > 0) {
    return BadInput(
        "an upsampler also needs the latents of its small images, and `embed` does not store those. Clear "
        "data.latents_url.");
  }
  task.prepare_data = [family](const DataConfig& data, const Path& folder) {
    Config resolved = family->config();
    *resolved.mutable_data() = data;
    return PrepareData(resolved, folder);
  };
  task.open_data = [family](const DataConfig& data, const Path& folder, Communicator& group) {
    Config resolved = family->config();
    *resolved.mutable_data() = data;
    return OpenTrainingData(MakeFamily(resolved), folder, group);
  };
  if (!task.blank_batch) task.blank_batch = std::bind_front(BlankBatch, inputs.sample, config.data().image_size());
  if (inputs.repa) {
    task.blank_batch = [blank = task.blank_batch, repa = *inputs.repa](int64_t samples) {
      constexpr int kUsualPatch = 14;
      const int64_t side = std::max(repa.image_size() / kUsualPatch, 1);
      TensorMap batch = blank(samples);
      batch[keys::kPatchFeatures] = at::zeros({samples, repa.feature_dim(), side, side});
      return batch;
    };
  }
  return CheckDataConfig(config.data(), inputs.sample);
}

}  // namespace dalle2
