#include "dalle2/families/vae/vae_family.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/families/vae/vae_format.h"
#include "dalle2/model/vae/discrete.h"
#include "dalle2/model/vae/kinds.h"

namespace dalle2 {
namespace {

TensorMap Scores(const TensorMap& values, int64_t tokens) {
  const at::Tensor counts = values.at("tokens").flatten().to(at::kLong).bincount({}, tokens).to(at::kDouble);
  const at::Tensor shares = counts / counts.sum();
  return {{"reconstruction_mse", values.at("error")},
          {"codebook_use", counts > 0},
          {"codebook_perplexity", (-shares.xlogy(shares).sum()).exp()}};
}

}  // namespace

ModelInputs VaeFamily::Inputs() const { return {.sample = {.channels = config().vae().discrete().channels()}}; }

absl::StatusOr<Task> VaeFamily::MakeModel(at::Device /*device*/) const {
  if (config().vae().has_openai() || config().vae().has_vqgan())
    return BadInput(
        "only vae.discrete can be trained. A pretrained VAE is used as it is: name its folder with encoder.vae.");
  ASSIGN_OR_RETURN(const std::unique_ptr<Vae> vae, MakeVae(config().vae()));
  if (const int size = config().data().image_size(); size < 1 || size % vae->shape().stride != 0)
    return BadInput("data.image_size is ", size, ". Set it to a multiple of ", vae->shape().stride,
                    ", or lower vae.discrete.num_layers.");
  const DiscreteVaeConfig& discrete = config().vae().discrete();
  const auto objective = std::make_shared<VaeObjective>(discrete);
  Task task = {.config = config(), .network = DiscreteVae::BuildNetwork(discrete), .objective = objective};
  task.config.mutable_vae()->mutable_discrete();
  task.describe_step = [objective](int64_t step) {
    return std::map<std::string, double>{{"temperature", objective->Temperature(step)}};
  };
  task.generate = [](const TensorMap& batch, const Rng&, const InferFn& infer) {
    return VaeObjective::Reconstruct(batch, infer).at("output");
  };
  task.predict = [](const TensorMap& batch, const Rng&, const InferFn& infer) {
    const TensorMap outputs = VaeObjective::Reconstruct(batch, infer);
    return TensorMap{{"tokens", outputs.at("tokens")},
                     {"error", (outputs.at("output") - batch.at(keys::kImage)).square().mean({1, 2, 3})}};
  };
  task.score = [tokens = discrete.num_tokens()](const TensorMap& values) { return Scores(values, tokens); };
  task.score_names = {{"reconstruction_mse", false}, {"codebook_use", true}, {"codebook_perplexity", true}};
  return task;
}

SamplingTraits VaeFamily::Traits() const { return {.role = SamplingTraits::Role::kAutoencoder}; }

const PythonFormat& VaeFamily::Python() const {
  static const VaeFormat format;
  return format;
}

}  // namespace dalle2
