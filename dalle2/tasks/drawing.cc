#include "dalle2/tasks/drawing.h"

#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/model/dalle/dalle.h"
#include "dalle2/model/dalle/transformer.h"
#include "dalle2/model/imagen/imagen.h"
#include "dalle2/model/imagen/unet.h"
#include "dalle2/model/prior/network.h"
#include "dalle2/model/prior/prior.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/unet.h"
#include "dalle2/training/stepper.h"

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
  if (config.has_dalle()) {
    ASSIGN_OR_RETURN(const DalleConfig resolved, ResolveDalle(config.dalle()));
    return StageModel{BuildDalle(resolved), std::bind_front(&Dalle::Generate, Dalle(resolved))};
  }
  const int64_t size = config.data().image_size();
  const auto drawing = [size, repeats = request.inpaint_repeats](const auto& model) {
    return [=](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
      return model->Draw(batch, model->config().has_upsampler() ? rng.Fork(size) : rng, infer, repeats);
    };
  };
  if (config.has_imagen()) {
    ASSIGN_OR_RETURN(const std::shared_ptr<const Imagen> imagen, Imagen::Create(config.imagen(), size));
    return StageModel{BuildImagenUnet(imagen->config()), drawing(imagen)};
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<const Decoder> decoder, Decoder::Create(config.decoder(), size, device));
  return StageModel{BuildUnet(decoder->config().unet()), drawing(decoder)};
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

// For each sample, the one of `count` candidates that the judge finds nearest to its prompt.
at::Tensor BestOf(int count, const std::function<at::Tensor(int)>& draw,
                  const std::function<at::Tensor(const at::Tensor&)>& judge) {
  at::Tensor best = draw(0);
  at::Tensor best_score = count > 1 ? judge(best) : at::Tensor();
  for (int i = 1; i < count; ++i) {
    const at::Tensor candidate = draw(i);
    const at::Tensor score = judge(candidate);
    best = at::where(PerSample(score > best_score, best), candidate, best);
    best_score = at::maximum(best_score, score);
  }
  return best;
}

// Runs one stage on the pictures [first, end). `carried` holds what earlier stages made for them.
absl::Status RunStage(const Chain::Stage& stage, const StageModel& model, const DrawRequest& request,
                      const DrawInputs& inputs, const Job& job, int64_t first, int64_t end, const TensorMap& carried,
                      const ResultSink& sink) {
  const Executor::Options options = {job.device, job.precision};
  Encoders encoders = inputs.readers;
  encoders.vae = inputs.vaes.at(&stage);
  for (int64_t begin = first; begin < end; begin += request.batch_size) {
    const int64_t count = std::min(request.batch_size, end - begin);
    TensorMap batch = SliceBatch(carried, begin - first, begin - first + count);
    const at::Tensor conditions = at::floor_divide(at::arange(begin, begin + count), request.count);
    for (const auto& [name, rows] : inputs.rows) batch.emplace(name, rows.index_select(0, conditions % rows.size(0)));
    batch = encoders.Encode(stage.config, ToModelInput(batch, job.device), options);
    const Rng rng = Rng(request.seed, job.device).Fork("sample").ForSamples(begin, count);
    const auto draw = [&](int candidate) {
      const InferFn infer = [&](const TensorMap& values) { return Infer(model.network, values, rng, options); };
      return encoders.Decode(stage.config, model.run(batch, candidate == 0 ? rng : rng.Fork(candidate), infer));
    };
    const auto judge = [&](const at::Tensor& pictures) {
      return inputs.judge->Similarity(pictures, batch.at("judge_tokens"), options);
    };
    const at::Tensor results = BestOf(stage.config.dalle().sampler().best_of(), draw, judge).cpu();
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
      RETURN_IF_ERROR(
          RunStage(*stage, model, request, inputs, job, first, end, carried, stage == stages.back() ? sink : keep));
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
  const auto can_be_guided = [](const Chain::Stage& stage) {
    return stage.config.has_imagen() ? CanBeGuided(stage.config.imagen()) : CanBeGuided(stage.config.decoder());
  };
  const bool any_guided = std::ranges::any_of(chain.decoders, can_be_guided);
  for (size_t i = 0; i < count; ++i) {
    Config& config = chain.decoders[i].config;
    const std::string sampler =
        absl::StrCat(Config::descriptor()->FindFieldByNumber(config.model_case())->name(), ".sampler.");
    if (!steps.empty() && config.has_dalle())
      return BadInput("DALL-E 1 takes a step for each token. Leave --steps out.");
    if (!steps.empty()) RETURN_IF_ERROR(SetField(sampler + "steps", absl::StrCat(steps[i % steps.size()]), config));
    if (cond_scales.size() > 1 || (!cond_scales.empty() && (can_be_guided(chain.decoders[i]) || !any_guided)))
      RETURN_IF_ERROR(
          SetField(sampler + "cond_scale", absl::StrFormat("%.17g", cond_scales[i % cond_scales.size()]), config));
  }
  return absl::OkStatus();
}

}  // namespace dalle2
