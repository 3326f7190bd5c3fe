#include "dalle2/training/initial_state.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/training/init_from.h"
#include "dalle2/training/snapshots.h"

namespace dalle2 {
namespace {

auto BitwiseSettings(const Config& config) {
  const TrainConfig& train = config.train();
  return std::tuple(train.bitwise(), train.micro_batch_size(), train.threads(), train.precision(),
                    train.kernels() == TrainConfig::plain, config.parallel().bucket_mib());
}

}  // namespace

absl::StatusOr<InitialState> LoadInitialState(Communicator& group, const Task& task, const Path& run_folder,
                                              Stepper& stepper) {
  InitialState initial;
  RETURN_IF_ERROR(stepper.Load([&](const Pieces& state) -> absl::Status {
    ASSIGN_OR_RETURN(initial.saved, LoadSnapshot(group, CheckpointHistory(run_folder), state));
    return absl::OkStatus();
  }));
  if (initial.saved) {
    if (stepper.has_ema() && !initial.saved->config().ema().enabled()) stepper.RestartEma();
    return initial;
  }
  if (task.config.train().init_from().empty()) {
    stepper.Initialize();
    return initial;
  }
  const Path named = ResolveStage(task.config.train().init_from(), run_folder);
  initial.base = Broadcast(group, FindCheckpoint(named).value_or(named));
  RETURN_IF_ERROR(stepper.Initialize(
      [&](const Pieces& weights) { return LoadWeights(group, task.config, task.network, initial.base, weights); }));
  return initial;
}

void WarnIfEncodersDiffer(const Path& base, std::vector<FrozenModel> frozen) {
  const std::vector<FrozenModel> of_base = FrozenOf(ReadManifest(base).value_or(Manifest()));
  const absl::Status same = MergeFrozen(of_base, "train.init_from was trained with", "this run has", frozen);
  LOG_IF(WARNING, !same.ok()) << same.message() << " Otherwise the model has to learn their new meaning.";
}

void WarnIfBitsWillDiffer(const Config& saved, const Config& now) {
  LOG_IF(WARNING, saved.train().bitwise() && BitwiseSettings(saved) != BitwiseSettings(now))
      << "train.bitwise, micro_batch_size, threads, precision, kernels or parallel.bucket_mib has changed, so the "
         "results will differ from an uninterrupted run's by rounding errors.";
}

}  // namespace dalle2
