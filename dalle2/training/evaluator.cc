#include "dalle2/training/evaluator.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/sample.h"
#include "dalle2/tracking/pictures.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/grid_inputs.h"
#include "dalle2/training/whole_batch.h"

namespace dalle2 {
namespace {

// Predicting takes many passes of the network, so no more batches are scored than hold this many samples.
constexpr int64_t kMostScored = 1024;

// Leaves a sampler's loop from inside its denoiser.
struct Interrupted : std::exception {};

// Asks all ranks whether to stop, a few times a second. A sampler calls the network far more often than that, and a
// vote for each call would slow it down. The ranks must skip the same calls, so they also vote on how many to skip.
class StopPoll {
 public:
  StopPoll(Communicator& group, const std::function<bool()>& should_stop) : group_(group), should_stop_(should_stop) {}

  bool ShouldStop() {
    if (--calls_left_ > 0) return false;
    constexpr uint32_t kStop = 1;
    constexpr uint32_t kSlow = 2;
    const bool slow = since_vote_.Seconds() > 0.25;
    const uint32_t vote = group_.Vote((should_stop_() ? kStop : 0) | (slow ? kSlow : 0));
    stride_ = (vote & kSlow) != 0 ? std::max(stride_ / 2, 1) : std::min(2 * stride_, 64);
    calls_left_ = stride_;
    since_vote_ = Stopwatch();
    return (vote & kStop) != 0;
  }

 private:
  Communicator& group_;
  const std::function<bool()>& should_stop_;
  Stopwatch since_vote_;
  int stride_ = 1;
  int calls_left_ = 1;
};

// Of each loss over all samples, and over those in each quarter of the noise levels, from the least noisy.
std::map<std::string, double> MeansOf(TensorMap values) {
  const auto levels = values.extract("noise_level");
  const at::Tensor quarter = levels ? (levels.mapped() * 4).floor().clamp(0, 3) + 1 : at::Tensor();
  std::map<std::string, double> means;
  for (const auto& [name, all] : values) {
    for (int part = 0; part <= (levels ? 4 : 0); ++part) {
      const at::Tensor chosen = (part == 0 ? all : all.masked_select(quarter == part)).to(at::kDouble);
      if (chosen.numel() > 0)
        means[part == 0 ? name : absl::StrCat(name, "_noise_", part)] = chosen.mean().item<double>();
    }
  }
  return means;
}

absl::StatusOr<std::unique_ptr<Source>> OpenTogether(Communicator& group, const Dataset& data, const Reading& reading) {
  absl::StatusOr<std::unique_ptr<Source>> source = data.Open(reading);
  RETURN_IF_ERROR(AllReduceStatus(group, source.status()));
  return source;
}

}  // namespace

absl::StatusOr<Dataset::Count> CountTogether(Communicator& group, const Dataset& data, Split split, int64_t limit) {
  Dataset::Count count{};
  ASSIGN_OR_RETURN(const std::string text, FromRankZero(
                                               group,
                                               [&]() -> absl::StatusOr<std::string> {
                                                 ASSIGN_OR_RETURN(count, data.CountSamples(split, limit));
                     return absl::StrCat(count.samples, count.estimated ? "~" : "");
                                               }));
  return Dataset::Count{std::stoll(text), text.ends_with('~')};
}

absl::Status Evaluator::Run(bool averaged, const std::function<void(const InferFn&)>& work) {
  absl::Status status;
  StopPoll poll(*job_.group, should_stop_);
  stepper_.WithWeights(averaged, [&](const InferFn& infer) {
    try {
      work([&](const TensorMap& inputs) {
        if (poll.ShouldStop()) throw Interrupted();
        return infer(inputs);
      });
    } catch (const Interrupted&) {
      status = absl::CancelledError();
    }
  });
  return status;
}

absl::StatusOr<Reading> Evaluator::PlanReading(Split split, int64_t& samples) {
  // Lanes run at one speed, so they repeat their short shards before they finish their long ones. That matters only if
  // much of the split is wanted.
  const int64_t plenty = 2 * std::min(samples, INT64_MAX / 2);
  const std::pair key = {split, plenty};
  if (!counts_.contains(key)) {
    ASSIGN_OR_RETURN(counts_[key], CountTogether(*job_.group, data_, split, plenty));
    const Config& config = task_.config;
    const bool expected =
        config.validation().samples() > 0 && (config.data().splits().val() > 0 || config.stopping().ByteSizeLong() > 0);
    LOG_IF(WARNING, counts_[key].samples == 0 && split == Split::kVal && expected && job_.group->rank() == 0)
        << "no sample fell into the validation split, so there is no validation loss. Raise data.splits.val.";
  }
  const Dataset::Count& count = counts_[key];
  samples = std::min(samples, count.samples);
  return Reading{.split = split,
                 .global_batch = task_.config.train().global_batch_size(),
                 .slots = stepper_.share().Slots(),
                 .threads = job_.data_threads,
                 .training = false,
                 .exactly = count.samples < plenty && !count.estimated ? samples : 0,
                 .samples = samples,
                 .give_up = [this](double seconds) { return seconds > 1 && should_stop_(); }};
}

absl::Status Evaluator::AddLosses(Split split, Metrics& metrics) {
  int64_t samples = task_.config.validation().samples();
  ASSIGN_OR_RETURN(Reading reading, PlanReading(split, samples));
  if (samples == 0) return absl::OkStatus();
  reading.in_buckets = true;
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, OpenTogether(*job_.group, data_, reading));
  const std::string prefix = split == Split::kVal ? "val_" : "test_";
  std::vector<TensorMap> losses;
  std::vector<TensorMap> predictions;
  for (int64_t number = 0; number * reading.global_batch < samples; ++number) {
    const absl::StatusOr<Batch> batch = source->Next();
    RETURN_IF_ERROR(AllReduceStatus(*job_.group, batch.status()));
    const int64_t done = number * reading.global_batch;
    const std::vector<Stepper::EncodedBatch> parts =
        stepper_.SplitIntoMicroBatches(batch->tensors, stepper_.share(), Rng(0, job_.device).Fork("held out"), done);
    const bool predicts = task_.predict && done < kMostScored;
ASSIGN_OR_RETURN(const TensorMap values, Measure(parts, number, predicts ? &predictions : nullptr));
    // The last batch is full like any other, and only its start counts.
    losses.push_back(SliceBatch(values, 0, samples - done));
  }
  for (const auto& [name, mean] : MeansOf(JoinBatches(losses))) metrics.emplace_back(prefix + name, mean);
  if (predictions.empty()) return absl::OkStatus();
  for (const auto& [name, score] : task_.score(SliceBatch(JoinBatches(predictions), 0, samples)))
    metrics.emplace_back(prefix + name, score.to(at::kDouble).mean().item<double>());
  return absl::OkStatus();
}

absl::StatusOr<TensorMap> Evaluator::Measure(const std::vector<Stepper::EncodedBatch>& parts, int64_t number,
                                             std::vector<TensorMap>* predictions) {
  TensorMap values;
  RETURN_IF_ERROR(
      Run(/*averaged=*/false, [&](const InferFn& infer) { values = stepper_.Losses(parts, number, infer); }));
  RETURN_IF_ERROR(Run(/*averaged=*/true, [&](const InferFn& infer) {
    if (stepper_.has_ema()) values["loss_ema"] = stepper_.Losses(parts, number, infer).at("loss");
    if (predictions == nullptr) return;
    std::vector<TensorMap> own;
    own.reserve(parts.size());
    for (const Stepper::EncodedBatch& part : parts)
      own.push_back(task_.predict(part.input, part.rng.Fork("predict"), infer));
    predictions->push_back(Gather(JoinMicroBatches(stepper_.share(), own)));
  }));
  return Gather(values);
}

TensorMap Evaluator::Gather(const TensorMap& own) const {
  TensorMap all = GatherBatch(stepper_.data_group(), stepper_.share(), own);
  for (auto& [name, value] : all) value = value.cpu();
  return all;
}

absl::StatusOr<at::Tensor> Evaluator::Generate(const TensorMap& batch, const BatchShare& share,
                                               std::string_view purpose, int64_t first) {
  const std::vector<Stepper::EncodedBatch> inputs =
      stepper_.SplitIntoMicroBatches(batch, share, Rng(0, job_.device).Fork(purpose), first);
  std::vector<TensorMap> parts;
  RETURN_IF_ERROR(Run(/*averaged=*/true, [&](const InferFn& infer) {
    for (const Stepper::EncodedBatch& part : inputs)
      parts.push_back({{keys::kImage, training_data_.decode(task_.generate(part.input, part.rng, infer)).cpu()}});
  }));
  return JoinMicroBatches(share, parts).at(keys::kImage);
}

absl::Status Evaluator::AddScores(Metrics& metrics) {
  const Config& config = task_.config;
  int64_t samples = 0;
  Reading reading;
  for (const Split split : {Split::kVal, Split::kTest, Split::kTrain}) {
    samples = config.evaluate().samples();
    ASSIGN_OR_RETURN(reading, PlanReading(split, samples));
    if (samples > 1) break;
  }
  const bool announce = job_.group->rank() == 0;
  if (!sheet_) {
    sheet_.emplace(config.evaluate(), training_data_.extractor, stepper_.data_group(), job_.device,
                   absl::StrCat(config.data().url(), config.data().image_size(), " ", samples), stepper_.share());
    LOG_IF(WARNING, announce && reading.split == Split::kTrain)
        << "too few samples are held out, so the scores are of training samples. Raise data.splits.val.";
    LOG_IF(INFO, samples < config.evaluate().samples())
        << "The scores are of all " << samples << " samples of their split.";
  }
  sheet_->Clear();
  const Dataset& data = training_data_.captioned == nullptr ? data_ : *training_data_.captioned;
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, OpenTogether(*job_.group, data, reading));
  for (int64_t done = 0; done < samples; done += reading.global_batch) {
    const absl::StatusOr<Batch> batch = source->Next();
    RETURN_IF_ERROR(AllReduceStatus(*job_.group, batch.status()));
    ASSIGN_OR_RETURN(const at::Tensor drawn, Generate(batch->tensors, stepper_.share(), "scores", done));
    const at::Tensor real = ToModelInput(batch->tensors, at::kCPU).at(keys::kImage);
    const int64_t count = std::min(reading.global_batch, samples - done);
    sheet_->AddReal(real, count);
    sheet_->AddGenerated(drawn, count);
    sheet_->AddPairs(real, drawn, count);
    sheet_->AddCaptioned(drawn, CaptionsOf(batch->tensors), count);
  }
  std::ranges::move(sheet_->Finish(announce), std::back_inserter(metrics));
  return absl::OkStatus();
}

absl::Status Evaluator::PreparePrompts() {
  if (prompt_inputs_ || task_.config.grid().prompts().empty()) return absl::OkStatus();
  // Rank 0 alone runs the encoders and the earlier stages, so the inputs do not depend on the number of ranks.
  TensorMap inputs;
  RETURN_IF_ERROR(LongWorkOnRankZero(*job_.group, [&] {
    const absl::StatusOr<TensorMap> made = training_data_.prompt_inputs(job_);
    inputs = made.value_or(TensorMap());
    return At("grid.prompts", made.status());
  }));
  prompt_inputs_ = BroadcastBatch(*job_.group, inputs);
  return absl::OkStatus();
}

bool Evaluator::has_grid() const {
  const GridConfig& grid = task_.config.grid();
  const bool has_prompts = prompt_inputs_ ? !prompt_inputs_->empty() : !grid.prompts().empty();
  return task_.generate && (grid.pictures() > 0 || has_prompts);
}

std::vector<std::string> Evaluator::grid_captions() const {
  std::vector<std::string> captions = sample_captions_;
  if (prompt_inputs_ && !prompt_inputs_->empty())
    std::ranges::copy(task_.config.grid().prompts(), std::back_inserter(captions));
  return captions;
}

// From the test split, or from the first other one that has enough.
absl::Status Evaluator::ReadGridSamples() {
  const int64_t pictures = task_.config.grid().pictures();
  if (pictures == 0 || !grid_samples_.empty()) return absl::OkStatus();
  Reading reading = {.global_batch = pictures, .training = false, .exactly = pictures, .samples = pictures};
  for (const Split split : {Split::kTest, Split::kVal}) {
    ASSIGN_OR_RETURN(const Dataset::Count count, CountTogether(*job_.group, data_, split, pictures));
    if (count.samples < pictures) continue;
    reading.split = split;
    break;
  }
  const absl::StatusOr<TensorMap> samples = FirstBatch(data_, reading);
  RETURN_IF_ERROR(AllReduceStatus(*job_.group, samples.status()));
  grid_samples_ = *samples;
  sample_captions_ = CaptionsOf(grid_samples_);
  if (!training_data_.open_captioned) return absl::OkStatus();
  return LongWorkOnRankZero(*job_.group, [&] {
    const absl::StatusOr<std::vector<std::string>> captions =
        FindCaptions(training_data_, reading, grid_samples_.at(keys::kImage));
    LOG_IF(INFO, !captions.ok()) << "The grid's images have no captions: " << captions.status().message();
    sample_captions_ = captions.value_or(std::vector<std::string>());
    return absl::OkStatus();
  });
}

absl::StatusOr<at::Tensor> Evaluator::GenerateTogether(const TensorMap& batch, std::string_view purpose) {
  Communicator& group = stepper_.data_group();
  // All ranks generate equally many, so that they stay in step. Those past the end are thrown away.
  TensorMap own;
  for (const auto& [name, tensor] : batch) own[name] = ShareOf(group, tensor);
  const BatchShare share = stepper_.ShareOfOtherBatch(group.size() * own.begin()->second.size(0));
  ASSIGN_OR_RETURN(const at::Tensor drawn, Generate(own, share, purpose, 0));
  return GatherBatch(group, share, {{"drawn", drawn}}).at("drawn").slice(0, 0, batch.begin()->second.size(0));
}

absl::Status Evaluator::WriteGrid(const Path& path) {
  RETURN_IF_ERROR(PreparePrompts());
  if (!has_grid()) return absl::OkStatus();
  RETURN_IF_ERROR(ReadGridSamples());
  SampleGrid grid = {.captions = sample_captions_};
  if (!grid_samples_.empty()) {
    grid.real = ToModelInput(grid_samples_, at::kCPU).at(keys::kImage);
    ASSIGN_OR_RETURN(grid.generated, GenerateTogether(grid_samples_, "grid"));
  }
  if (prompt_inputs_ && !prompt_inputs_->empty()) {
    grid.prompts = {task_.config.grid().prompts().begin(), task_.config.grid().prompts().end()};
    ASSIGN_OR_RETURN(grid.prompted, GenerateTogether(*prompt_inputs_, "grid prompts"));
  }
  if (job_.group->rank() != 0) return absl::OkStatus();
  const absl::Status written = WriteSampleGrid(path, grid);
  LOG_IF(WARNING, !written.ok()) << "the grid is lost: " << written.message();
  return absl::OkStatus();
}

}  // namespace dalle2
