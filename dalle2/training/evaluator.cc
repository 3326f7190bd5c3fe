#include "dalle2/training/evaluator.h"

#include <cstring>

#include "dalle2/base/status.h"
#include "dalle2/tracking/pictures.h"

namespace dalle2 {
namespace {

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
  try {
    stepper_.WithWeights(averaged, [&](const InferFn& infer) {
      work([&](const TensorMap& inputs) {
        if (should_stop_()) throw Interrupted();
        return infer(inputs);
      });
    });
  } catch (const Interrupted&) {
    return absl::CancelledError();
  }
  return absl::OkStatus();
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
                 .rank = job_.group->rank(),
                 .ranks = job_.group->size(),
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
  const int kinds = stepper_.has_average() ? 2 : 1;
  const at::Tensor sums = at::zeros({kinds}, at::TensorOptions(job_.device).dtype(at::kDouble));
  for (int64_t number = 0; number * reading.global_batch < samples; ++number) {
    ASSIGN_OR_RETURN(const Batch batch, source->Next());
    const TensorMap input = ToModelInput(batch.tensors, job_.device);
    for (int kind = 0; kind < kinds; ++kind) {
      RETURN_IF_ERROR(Run(kind == 1, [&](const InferFn& infer) {
        for (int64_t begin = 0; begin < share; begin += stepper_.micro_batch()) {
          const int64_t end = std::min(begin + stepper_.micro_batch(), share);
          const int64_t ordinal = number * reading.global_batch + reading.rank * share + begin;
          const Rng rng = Rng(0, job_.device).Fork("held out").ForSamples(ordinal, end - begin);
          const Objective::Example example =
              task_.objective->Prepare(SliceBatch(input, begin, end), rng, number, infer);
          const at::Tensor losses = task_.objective->Loss(infer(example.inputs), example.targets);
          // The last batch is full like any other, and only its start counts.
          sums[kind].add_(losses.slice(0, 0, std::max<int64_t>(samples - ordinal, 0)).sum());
        }
      }));
    }
  }
  const at::Tensor total = sums.cpu();
  job_.group->AllReduce(total)();
  for (int kind = 0; kind < kinds; ++kind) {
    metrics.emplace_back(absl::StrCat(split == Split::kVal ? "val" : "test", "_loss", kind == 1 ? "_ema" : ""),
                         total[kind].item<double>() / static_cast<double>(samples));
  }
  return absl::OkStatus();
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
    ASSIGN_OR_RETURN(grid_samples_, GridSamples());
  }
  Communicator& group = *job_.group;
  const at::Tensor real = ToModelInput(*grid_samples_, at::kCPU).at("image");
  const int64_t pictures = real.size(0);
  // All ranks draw equally many, so that they stay in step. Those past the end are thrown away.
  const int64_t share = (pictures + group.size() - 1) / group.size();
  TensorMap own;
  for (const auto& [name, tensor] : *grid_samples_) {
    own[name] = tensor.index_select(0, at::arange(group.rank() * share, (group.rank() + 1) * share) % pictures);
  }
  const TensorMap input = ToModelInput(own, job_.device);
  Tensors parts;
  RETURN_IF_ERROR(Run(/*averaged=*/true, [&](const InferFn& infer) {
    for (int64_t begin = 0; begin < share; begin += stepper_.micro_batch()) {
      const int64_t end = std::min(begin + stepper_.micro_batch(), share);
      const Rng rng = Rng(0, job_.device).Fork("grid").ForSamples(group.rank() * share + begin, end - begin);
      parts.push_back(task_.draw(SliceBatch(input, begin, end), rng, infer).cpu());
    }
  }));
  const at::Tensor drawn = at::cat(parts).contiguous();
  const std::vector<std::string> all = group.AllGather({static_cast<const char*>(drawn.data_ptr()), drawn.nbytes()});
  return OnRankZero(group, [&] {
    const at::Tensor joined = at::empty({group.size() * share, real.size(1), real.size(2), real.size(3)});
    for (int rank = 0; rank < group.size(); ++rank)
      std::memcpy(joined[rank * share].data_ptr(), all[rank].data(), drawn.nbytes());
    return WritePicture(path, MakeComparisonGrid(real, joined.slice(0, 0, pictures)));
  });
}

}  // namespace dalle2
