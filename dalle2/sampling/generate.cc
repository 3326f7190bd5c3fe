#include "dalle2/sampling/generate.h"

#include <span>

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/sampling/negative_prompt.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

// Images that pass through one stage before the next is loaded.
constexpr int64_t kRound = 1024;

SampleOptions OptionsOf(const Cascade::Stage& stage, const GenerationInputs& inputs) {
  return inputs.options.contains(&stage) ? inputs.options.at(&stage) : SampleOptions();
}

absl::StatusOr<Generator> MakeGenerator(const Cascade::Stage& stage, const SampleOptions& options, at::Device device) {
  RETURN_IF_ERROR(CheckBounds(stage.config));
  ASSIGN_OR_RETURN(Generator model, stage.family()->MakeGenerator(device, options));
  if (options.strength && StepsAtStrength(model.steps, *options.strength) < 1) {
    return BadInput("--strength=", *options.strength, " leaves none of its ", model.steps,
                    " denoising steps. Raise --strength or --steps.");
  }
  return model;
}

absl::StatusOr<Generator> LoadModel(const Cascade::Stage& stage, const GenerationRequest& request,
                                    const SampleOptions& options, const Job& job, bool announce) {
  const at::Device device = job.device;
  ASSIGN_OR_RETURN(Generator model, MakeGenerator(stage, options, device));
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

// Gives the batch's start image the stage's size, or removes it if the stage starts from noise.
void FitStartImage(const SampleOptions& options, TensorMap& batch) {
  const auto image = batch.extract(keys::kStartImage);
  if (!image || !options.strength || !options.size) return;
  batch[keys::kStartImage] =
      at::_upsample_bilinear2d_aa(image.mapped(), {options.size->height, options.size->width}, false);
}

// The images [first, end), which pass through the stages together.
class Round {
 public:
  Round(const GenerationRequest& request, const GenerationInputs& inputs, const Job& job, int64_t first)
      : request_(request), inputs_(inputs), job_(job), first_(first), end_(std::min(first + kRound, inputs.pictures)) {}

  absl::Status Run(Cascade& cascade, const ResultSink& sink) const {
    TensorMap carried;
    if (inputs_.negative_prior && NeedsNegativeImageEmbed(cascade, inputs_)) {
      LOG_IF(INFO, first_ == 0) << "The prior first makes the negative prompt's image embedding.";
      const TensorMap as_prompt = {{keys::kTokens, inputs_.rows.at(keys::kNegativeTokens)}};
      ASSIGN_OR_RETURN(carried[keys::kNegativeImageEmbed], Collect(*inputs_.negative_prior, as_prompt, {}));
    }
    if (inputs_.init_noise.defined()) carried[keys::kInitNoise] = inputs_.init_noise.slice(0, first_, end_);
    const std::vector<Cascade::Stage*> stages = cascade.stages();
    for (const Cascade::Stage* stage : std::span(stages).first(stages.size() - 1)) {
      ASSIGN_OR_RETURN(const at::Tensor results, Collect(*stage, inputs_.rows, carried));
      carried.erase(keys::kInitNoise);
      const bool is_prior = stage->traits().role == SamplingTraits::Role::kPrior;
      carried[is_prior ? keys::kImageEmbed : keys::kLowresImage] = results;
    }
    return RunStage(*stages.back(), inputs_.rows, carried, sink);
  }

 private:
  absl::StatusOr<at::Tensor> Collect(const Cascade::Stage& stage, const TensorMap& rows,
                                     const TensorMap& carried) const {
    Tensors parts;
    RETURN_IF_ERROR(RunStage(stage, rows, carried, [&](int64_t, const at::Tensor& results) {
      parts.push_back(results);
      return absl::OkStatus();
    }));
    return at::cat(parts);
  }

  // `rows` has the conditions, and `carried` what earlier stages made for each image.
  absl::Status RunStage(const Cascade::Stage& stage, const TensorMap& rows, const TensorMap& carried,
                        const ResultSink& sink) const {
    const SampleOptions sample_options = OptionsOf(stage, inputs_);
    ASSIGN_OR_RETURN(const Generator model, LoadModel(stage, request_, sample_options, job_, first_ == 0));
    const Executor::Options options = {job_.device, job_.precision};
    const std::shared_ptr<const Family> family = stage.family();
    Encoders encoders = inputs_.text_encoders;
    if (inputs_.vaes.contains(&stage)) encoders.vae = inputs_.vaes.at(&stage);
    for (int64_t begin = first_; begin < end_; begin += request_.batch_size) {
      const int64_t count = std::min(request_.batch_size, end_ - begin);
      TensorMap batch = SliceBatch(carried, begin - first_, begin - first_ + count);
      const at::Tensor conditions = at::floor_divide(at::arange(begin, begin + count), request_.count);
      for (const auto& [name, all] : rows) batch.emplace(name, all.index_select(0, conditions % all.size(0)));
      FitStartImage(sample_options, batch);
      batch = Encode(encoders, *family, std::move(batch));

      const Rng rng = Rng(request_.seed, job_.device).Fork("sample").ForSamples(begin, count);
      const auto draw = [&](int candidate) {
        const InferFn infer = [&](const TensorMap& values) { return Infer(model.network, values, rng, options); };
        return encoders.Decode(*family, model.generate(batch, candidate == 0 ? rng : rng.Fork(candidate), infer));
      };
      const auto ranker = [&](const at::Tensor& pictures) {
        return inputs_.ranker->Similarity(pictures, batch.at(keys::kRankerTokens), options);
      };
      const at::Tensor results = BestOf(family->Traits().clip_candidates, draw, ranker).cpu();
      if (!results.isfinite().all().item<bool>())
        return Failure("the results are not finite. Try less guidance, or fp32.");
      RETURN_IF_ERROR(sink(begin, results));
    }
    return absl::OkStatus();
  }

  TensorMap Encode(const Encoders& encoders, const Family& family, TensorMap batch) const {
    const Executor::Options options = {job_.device, job_.precision};
    const auto negative_tokens = batch.extract(keys::kNegativeTokens);
    batch = encoders.Encode(family, ToModelInput(batch, job_.device), options);
    if (negative_tokens) EncodeNegativePrompt(encoders, family, options, negative_tokens.mapped(), batch);
    if (request_.text_embed_replaces_prior && batch.contains(keys::kTextEmbed))
      batch.emplace(keys::kImageEmbed, batch.at(keys::kTextEmbed));
    return batch;
  }

  const GenerationRequest& request_;
  const GenerationInputs& inputs_;
  const Job& job_;
  int64_t first_;
  int64_t end_;
};

}  // namespace

absl::Status Generate(Cascade& cascade, const GenerationRequest& request, const GenerationInputs& inputs,
                      const Job& job, const ResultSink& sink) {
  // A mistake in the last stage's settings shows before the first has run.
  for (const Cascade::Stage* stage : cascade.stages())
    RETURN_IF_ERROR(At(stage->folder.string(), MakeGenerator(*stage, OptionsOf(*stage, inputs), at::kCPU).status()));
  RETURN_IF_ERROR(CheckNegativePromptGuides(cascade, inputs));
  for (int64_t first = 0; first < inputs.pictures; first += kRound)
    RETURN_IF_ERROR(Round(request, inputs, job, first).Run(cascade, sink));
  return absl::OkStatus();
}

}  // namespace dalle2
