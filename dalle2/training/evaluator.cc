#include "dalle2/training/evaluator.h"

#include <cstring>

#include "dalle2/base/status.h"
#include "dalle2/tracking/pictures.h"
#include "dalle2/training/whole_batch.h"

namespace dalle2 {
namespace {

// Predicting takes many passes of the network, so no more batches are scored than hold this many samples.
constexpr int64_t kMostScored = 1024;

// Leaves a sampler's loop from inside its denoiser.
struct Interrupted : std::exception {};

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
  stepper_.WithWeights(averaged, [&](const InferFn& infer) {
    try {
      work([&](const TensorMap& inputs) {
        if (should_stop_()) throw Interrupted();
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
  const int64_t plenty = 2 * std::min(task_.config.validation().samples(), INT64_MAX / 2);
  if (!counts_.contains(split)) {
    ASSIGN_OR_RETURN(counts_[split], CountTogether(*job_.group, data_, split, plenty));
    if (counts_[split].samples == 0 && split == Split::kVal && task_.config.data().splits().val() > 0 &&
        job_.group->rank() == 0) {
      LOG(WARNING)
          << "no sample fell into the validation split, so there is no validation loss. Raise data.splits.val.";
    }
  }
  const Dataset::Count& count = counts_[split];
  samples = std::min(task_.config.validation().samples(), count.samples);
  return Reading{.split = split,
                 .global_batch = task_.config.train().global_batch_size(),
                 .rank = stepper_.data_group().rank(),
                 .ranks = stepper_.data_group().size(),
                 .threads = job_.data_threads,
                 .training = false,
                 .exactly = count.samples < plenty && !count.estimated ? samples : 0};
}

absl::Status Evaluator::AddLosses(Split split, Metrics& metrics) {
  int64_t samples = 0;
  ASSIGN_OR_RETURN(const Reading reading, PlanReading(split, samples));
  if (samples == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, data_.Open(reading));
  const int64_t share = reading.global_batch / reading.ranks;
  const std::string prefix = split == Split::kVal ? "val_" : "test_";
  std::map<std::string, std::pair<at::Tensor, int64_t>> sums;  // And of how many samples.
  std::vector<TensorMap> predictions;
  for (int64_t number = 0; number * reading.global_batch < samples; ++number) {
    const absl::StatusOr<Batch> batch = source->Next();
    RETURN_IF_ERROR(Agree(*job_.group, batch.status()));
    const int64_t done = number * reading.global_batch;
    const int64_t first = done + reading.rank * share;
    const std::vector<Stepper::Part> parts =
        stepper_.Parts(batch->tensors, Rng(0, job_.device).Fork("held out"), first);
    ASSIGN_OR_RETURN(const TensorMap values, Measure(parts, number, task_.predict && done < kMostScored ? &predictions : nullptr));
    for (const auto& [name, value] : values) {
      // The last batch is full like any other, and only its start counts.
      const at::Tensor part = value.slice(0, 0, std::max<int64_t>(samples - first, 0)).to(at::kDouble).sum().view({1});
      auto& [sum, count] = sums[name];
      sum = sum.defined() ? sum + part : part;
      count += std::min(reading.global_batch, samples - done);
    }
  }
  for (const auto& [name, total] : sums) {
    const at::Tensor sum = total.first.cpu();
    stepper_.data_group().AllReduce(sum)();
    metrics.emplace_back(prefix + name, sum.item<double>() / static_cast<double>(total.second));
  }
  if (predictions.empty()) return absl::OkStatus();
  for (const auto& [name, score] : task_.score(SliceBatch(JoinBatches(predictions), 0, samples)))
    metrics.emplace_back(prefix + name, score.to(at::kDouble).mean().item<double>());
  return absl::OkStatus();
}

absl::StatusOr<TensorMap> Evaluator::Measure(const std::vector<Stepper::Part>& parts, int64_t number,
                                             std::vector<TensorMap>* predictions) {
  TensorMap values;
  RETURN_IF_ERROR(
      Run(/*averaged=*/false, [&](const InferFn& infer) { values["loss"] = stepper_.Losses(parts, number, infer); }));
  RETURN_IF_ERROR(Run(/*averaged=*/true, [&](const InferFn& infer) {
    if (stepper_.has_average()) values["loss_ema"] = stepper_.Losses(parts, number, infer);
    if (predictions == nullptr) return;
    std::vector<TensorMap> own;
    own.reserve(parts.size());
    for (const Stepper::Part& part : parts) own.push_back(task_.predict(part.input, part.rng.Fork("predict"), infer));
    for (auto& [name, value] : predictions->emplace_back(GatherBatch(stepper_.data_group(), JoinBatches(own))))
      value = value.cpu();
  }));
  return values;
}

// From the test split, or from the first other one that has enough.
absl::StatusOr<TensorMap> Evaluator::GridSamples() {
  const int64_t pictures = task_.config.grid().pictures();
  Reading reading = {.global_batch = pictures, .training = false, .exactly = pictures};
  for (const Split split : {Split::kTest, Split::kVal}) {
    ASSIGN_OR_RETURN(const Dataset::Count count, CountTogether(*job_.group, data_, split, pictures));
    if (count.samples < pictures) continue;
    reading.split = split;
    break;
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, data_.Open(reading));
  ASSIGN_OR_RETURN(const Batch batch, source->Next());
  return batch.tensors;
}

absl::Status Evaluator::WriteGrid(const Path& path) {
  if (!grid_samples_) {
    const absl::StatusOr<TensorMap> samples = GridSamples();
    RETURN_IF_ERROR(Agree(*job_.group, samples.status()));
    grid_samples_ = *samples;
  }
  Communicator& group = stepper_.data_group();
  const at::Tensor real = ToModelInput(*grid_samples_, at::kCPU).at("image");
  const int64_t pictures = real.size(0);
  // All ranks draw equally many, so that they stay in step. Those past the end are thrown away.
  const int64_t share = (pictures + group.size() - 1) / group.size();
  TensorMap own;
  for (const auto& [name, tensor] : *grid_samples_) {
    own[name] = tensor.index_select(0, at::arange(group.rank() * share, (group.rank() + 1) * share) % pictures);
  }
  const std::vector<Stepper::Part> inputs = stepper_.Parts(own, Rng(0, job_.device).Fork("grid"), group.rank() * share);
  Tensors parts;
  RETURN_IF_ERROR(Run(/*averaged=*/true, [&](const InferFn& infer) {
    for (const Stepper::Part& part : inputs)
      parts.push_back(feed_.decode(task_.draw(part.input, part.rng, infer)).cpu());
  }));
  const at::Tensor drawn = at::cat(parts).contiguous();
  const std::vector<std::string> all = group.AllGather({static_cast<const char*>(drawn.data_ptr()), drawn.nbytes()});
  if (job_.group->rank() != 0) return absl::OkStatus();
  const at::Tensor joined = at::empty({group.size() * share, real.size(1), real.size(2), real.size(3)});
  for (int rank = 0; rank < group.size(); ++rank)
    std::memcpy(joined[rank * share].data_ptr(), all[rank].data(), drawn.nbytes());
  const absl::Status written = WritePicture(path, MakeComparisonGrid(real, joined.slice(0, 0, pictures)));
  LOG_IF(WARNING, !written.ok()) << "the grid is lost: " << written.message();
  return absl::OkStatus();
}

}  // namespace dalle2
