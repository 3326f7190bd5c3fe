#include "dalle2/tasks/drawing.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/model/prior/network.h"
#include "dalle2/model/prior/prior.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/unet.h"

namespace dalle2 {
namespace {

// Pictures that pass through one stage before the next is loaded.
constexpr int64_t kRound = 1024;

struct StageModel {
  Network network;
  std::function<at::Tensor(const TensorMap&, const Rng&, const InferFn&)> run;
};

absl::StatusOr<StageModel> MakeModel(const Config& config, const DrawRequest& request, at::Device device) {
  RETURN_IF_ERROR(CheckBounds(config));
  if (config.has_prior()) {
    ASSIGN_OR_RETURN(const std::shared_ptr<const Prior> prior, Prior::Create(config.prior(), device));
    return StageModel{BuildPriorNetwork(prior->config()),
                      [prior](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
                        return prior->Predict(batch, prior->config().sampler(), rng.Fork("prior"), infer);
                      }};
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<const Decoder> decoder,
                   Decoder::Create(config.decoder(), config.data().image_size(), device));
  return StageModel{
      BuildUnet(decoder->config().unet()),
      [decoder, repeats = request.inpaint_repeats](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
        return decoder->Draw(batch, decoder->config().has_upsampler() ? rng.Fork(decoder->shape().back()) : rng, infer,
                             repeats);
      }};
}

absl::StatusOr<StageModel> LoadModel(const Chain::Stage& stage, const DrawRequest& request, at::Device device,
                                     bool announce) {
  ASSIGN_OR_RETURN(StageModel model, MakeModel(stage.config, request, device));
  TensorMap weights;
  for (const auto& [name, parameter] : model.network.Parameters())
    weights[name] = parameter->value = at::empty(parameter->shape, device);
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(stage.folder));
  ASSIGN_OR_RETURN(const bool averaged, reader.ReadWeights(weights, request.averaged));
  LOG_IF(INFO, announce) << "Running the " << (averaged ? "EMA" : "live") << " weights of " << stage.folder.string()
                         << ".";
  return model;
}

// Runs one stage on the pictures [first, end). `carried` holds what earlier stages made for them.
absl::Status RunStage(const StageModel& model, const DrawRequest& request, const DrawInputs& inputs, const Job& job,
                      int64_t first, int64_t end, const TensorMap& carried, const ResultSink& sink) {
  const Executor::Options options = {job.device, job.precision};
  for (int64_t begin = first; begin < end; begin += request.batch_size) {
    const int64_t count = std::min(request.batch_size, end - begin);
    TensorMap batch = SliceBatch(carried, begin - first, begin - first + count);
    const at::Tensor conditions = at::floor_divide(at::arange(begin, begin + count), request.count);
    for (const auto& [name, rows] : inputs.rows) batch.emplace(name, rows.index_select(0, conditions % rows.size(0)));
    batch = ToDevice(batch, job.device);
    if (inputs.clip != nullptr) batch = inputs.clip->Encode(std::move(batch), options);
    const Rng rng = Rng(request.seed, job.device).Fork("sample").ForSamples(begin, count);
    const at::Tensor results =
        model.run(batch, rng, [&](const TensorMap& values) { return Infer(model.network, values, rng, options); })
            .cpu();
    if (!results.isfinite().all().item<bool>())
      return Failure("the results are not finite. Try less guidance, or fp32.");
    RETURN_IF_ERROR(sink(begin, results));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Draw(Chain& chain, const DrawRequest& request, const DrawInputs& inputs, const Job& job,
                  const ResultSink& sink) {
  const std::vector<Chain::Stage*> stages = chain.stages();
  // A mistake in the last stage's settings shows before the first has run.
  for (const Chain::Stage* stage : stages)
    RETURN_IF_ERROR(At(stage->folder.string(), MakeModel(stage->config, request, at::kCPU).status()));
  for (int64_t first = 0; first < inputs.pictures; first += kRound) {
    const int64_t end = std::min(first + kRound, inputs.pictures);
    TensorMap carried;
    if (inputs.init_noise.defined()) carried["init_noise"] = inputs.init_noise.slice(0, first, end);
    for (const Chain::Stage* stage : stages) {
      ASSIGN_OR_RETURN(const StageModel model, LoadModel(*stage, request, job.device, first == 0));
      Tensors parts;
      const ResultSink keep = [&](int64_t, const at::Tensor& results) {
        parts.push_back(results);
        return absl::OkStatus();
      };
      RETURN_IF_ERROR(RunStage(model, request, inputs, job, first, end, carried, stage == stages.back() ? sink : keep));
      carried.erase("init_noise");
      if (!parts.empty()) carried[stage->config.has_prior() ? "image_embed" : "small"] = at::cat(parts);
    }
  }
  return absl::OkStatus();
}

absl::Status SetDecoderSamplers(const std::vector<int>& steps, const std::vector<double>& cond_scales, Chain& chain) {
  const size_t count = chain.decoders.size();
  for (const size_t given : {steps.size(), cond_scales.size()}) {
    if (given > 0 && count == 0)
      return BadInput("--steps and --cond_scale are for decoders. A prior takes --prior_steps and --prior_cond_scale.");
    if (given > 1 && given != count)
      return BadInput("--steps and --cond_scale take one value, or one for each of the ", count,
                      " decoder stages that draw.");
  }
  const bool any_guided = std::ranges::any_of(
      chain.decoders, [](const Chain::Stage& stage) { return CanBeGuided(stage.config.decoder()); });
  for (size_t i = 0; i < count; ++i) {
    DecoderConfig& decoder = *chain.decoders[i].config.mutable_decoder();
    if (!steps.empty()) decoder.mutable_sampler()->set_steps(steps[i % steps.size()]);
    if (cond_scales.size() > 1 || (!cond_scales.empty() && (CanBeGuided(decoder) || !any_guided)))
      decoder.mutable_sampler()->set_cond_scale(cond_scales[i % cond_scales.size()]);
  }
  return absl::OkStatus();
}

}  // namespace dalle2
