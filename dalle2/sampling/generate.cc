#include "dalle2/sampling/generate.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

// Images that pass through one stage before the next is loaded.
constexpr int64_t kRound = 1024;

absl::StatusOr<Generator> MakeGenerator(const Cascade::Stage& stage, const GenerationRequest& request,
                                        at::Device device) {
  RETURN_IF_ERROR(CheckBounds(stage.config));
  return stage.family()->MakeGenerator(device, request.inpaint_repeats);
}

absl::StatusOr<Generator> LoadModel(const Cascade::Stage& stage, const GenerationRequest& request, const Job& job,
                                    bool announce) {
  const at::Device device = job.device;
  ASSIGN_OR_RETURN(Generator model, MakeGenerator(stage, request, device));
  TensorMap weights;
  for (const auto& [name, parameter] : model.network.Parameters())
    weights[name] = parameter->value = at::empty(parameter->shape, device);
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(stage.folder));
  ASSIGN_OR_RETURN(const bool averaged, reader.ReadWeights(weights, request.averaged));
  LOG_IF(INFO, announce) << "Running the " << (averaged ? "EMA" : "live") << " weights of " << stage.folder.string()
                         << ".";
  weights.clear();
  if (!device.is_cpu() && job.precision != at::kFloat) CastForProducts(model.network.Parameters(), job.precision);
  return model;
}

// For each sample, the one of `count` candidates that the ranker finds nearest to its prompt.
at::Tensor BestOf(int count, const std::function<at::Tensor(int)>& draw,
                  const std::function<at::Tensor(const at::Tensor&)>& ranker) {
  at::Tensor best = draw(0);
  at::Tensor best_score = count > 1 ? ranker(best) : at::Tensor();
  for (int i = 1; i < count; ++i) {
    const at::Tensor candidate = draw(i);
    const at::Tensor score = ranker(candidate);
    best = at::where(PerSample(score > best_score, best), candidate, best);
    best_score = at::maximum(best_score, score);
  }
  return best;
}

// Runs one stage on the images [first, end). `carried` holds what earlier stages made for them.
absl::Status RunStage(const Cascade::Stage& stage, const Generator& model, const GenerationRequest& request,
                      const GenerationInputs& inputs, const Job& job, int64_t first, int64_t end,
                      const TensorMap& carried, const ResultSink& sink) {
  const Executor::Options options = {job.device, job.precision};
  const std::shared_ptr<const Family> family = stage.family();
  Encoders encoders = inputs.text_encoders;
  encoders.vae = inputs.vaes.at(&stage);
  for (int64_t begin = first; begin < end; begin += request.batch_size) {
    const int64_t count = std::min(request.batch_size, end - begin);
    TensorMap batch = SliceBatch(carried, begin - first, begin - first + count);
    const at::Tensor conditions = at::floor_divide(at::arange(begin, begin + count), request.count);
    for (const auto& [name, rows] : inputs.rows) batch.emplace(name, rows.index_select(0, conditions % rows.size(0)));
    batch = encoders.Encode(*family, ToModelInput(batch, job.device), options);
    const Rng rng = Rng(request.seed, job.device).Fork("sample").ForSamples(begin, count);
    const auto draw = [&](int candidate) {
      const InferFn infer = [&](const TensorMap& values) { return Infer(model.network, values, rng, options); };
      return encoders.Decode(*family, model.generate(batch, candidate == 0 ? rng : rng.Fork(candidate), infer));
    };
    const auto ranker = [&](const at::Tensor& pictures) {
      return inputs.ranker->Similarity(pictures, batch.at(keys::kRankerTokens), options);
    };
    const at::Tensor results = BestOf(family->Traits().clip_candidates, draw, ranker).cpu();
    if (!results.isfinite().all().item<bool>())
      return Failure("the results are not finite. Try less guidance, or fp32.");
    RETURN_IF_ERROR(sink(begin, results));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Generate(Cascade& cascade, const GenerationRequest& request, const GenerationInputs& inputs,
                      const Job& job, const ResultSink& sink) {
  const std::vector<Cascade::Stage*> stages = cascade.stages();
  // A mistake in the last stage's settings shows before the first has run.
  for (const Cascade::Stage* stage : stages)
    RETURN_IF_ERROR(At(stage->folder.string(), MakeGenerator(*stage, request, at::kCPU).status()));
  for (int64_t first = 0; first < inputs.pictures; first += kRound) {
    const int64_t end = std::min(first + kRound, inputs.pictures);
    TensorMap carried;
    if (inputs.init_noise.defined()) carried[keys::kInitNoise] = inputs.init_noise.slice(0, first, end);
    for (const Cascade::Stage* stage : stages) {
      ASSIGN_OR_RETURN(const Generator model, LoadModel(*stage, request, job, first == 0));
      Tensors parts;
      const ResultSink keep = [&](int64_t, const at::Tensor& results) {
        parts.push_back(results);
        return absl::OkStatus();
      };
      RETURN_IF_ERROR(
          RunStage(*stage, model, request, inputs, job, first, end, carried, stage == stages.back() ? sink : keep));
      carried.erase(keys::kInitNoise);
      const bool is_prior = stage->traits().role == SamplingTraits::Role::kPrior;
      if (!parts.empty()) carried[is_prior ? keys::kImageEmbed : keys::kLowresImage] = at::cat(parts);
    }
  }
  return absl::OkStatus();
}

}  // namespace dalle2
