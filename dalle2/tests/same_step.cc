#include "dalle2/tests/same_step.h"

#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/tests/runs.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {
namespace {

Path CheckpointOf(const Path& run, int step) { return run / absl::StrCat("checkpoints/step_", step); }

testing::AssertionResult SameMetrics(const Path& run, const Path& expected, int step, double tolerance) {
  if (!Metric(expected).contains(step)) return testing::AssertionFailure() << "the step was not logged";
  for (const std::string name : {"loss", "lr", "grad_norm", "val_loss", "val_loss_ema", "val_predicted_to_unrelated"}) {
    const std::map<int, double> values = Metric(expected, name);
    if (!values.contains(step)) continue;
    const std::map<int, double> actual = Metric(run, name);
    if (!actual.contains(step)) return testing::AssertionFailure() << name << " is missing";
    // A cosine may be near 0.
    const double floor = name.ends_with("unrelated") ? 1 : 0;
    testing::AssertionResult close = Close(at::tensor(actual.at(step)), at::tensor(values.at(step)), tolerance, floor);
    if (!close) return close << " in " << name;
  }
  return testing::AssertionSuccess();
}

// The direction in which AdamW moved a parameter in the last step.
at::Tensor AdamUpdate(const TensorMap& state, const std::string& parameter) {
  const auto updates = state.at("trainer/updates").item<double>();
  const at::Tensor m = state.at("adam_m/" + parameter) / (1 - std::pow(0.9, updates));
  const at::Tensor v = state.at("adam_v/" + parameter) / (1 - std::pow(0.99, updates));
  return m / (v.sqrt() + 1e-8);
}

testing::AssertionResult SameTensor(const TensorMap& actual, const TensorMap& expected, const std::string& name,
                                    double lr) {
  const at::Tensor& tensor = actual.at(name);
  const at::Tensor& reference = expected.at(name);
  // Adam's moments are far below 1, so they are compared at their own scale, which is that of a gradient.
  if (name.starts_with("adam_m/")) return Close(tensor, reference, 1e-4, 1e-3);
  if (name.starts_with("adam_v/")) return Close(tensor.sqrt(), reference.sqrt(), 1e-4, 1e-3);
  const std::string parameter = name.substr(name.find('/') + 1);
  if (!expected.contains("adam_m/" + parameter)) return Close(tensor, reference, 1e-5, 1);
  // Adam makes a full step even of a gradient that is only rounding error. So a weight and its EMA may also differ by
  // as much as the two runs' moments explain.
  const at::Tensor explained = lr * (AdamUpdate(actual, parameter) - AdamUpdate(expected, parameter)).abs();
  const at::Tensor explained_difference = (tensor - reference).clamp(-explained, explained);
  return Close(tensor - explained_difference, reference, 1e-5, 1);
}

}  // namespace

testing::AssertionResult SameStep(const Path& run, const Path& expected, int step, double metric_tolerance) {
  testing::AssertionResult metrics = SameMetrics(run, expected, step, metric_tolerance);
  if (!metrics) return metrics << " at step " << step;
  const double lr = Metric(expected, "lr").at(step);
  const TensorMap state = SavedState(CheckpointOf(run, step));
  const TensorMap expected_state = SavedState(CheckpointOf(expected, step));
  for (const auto& [name, tensor] : expected_state) {
    testing::AssertionResult same = SameTensor(state, expected_state, name, lr);
    if (!same) return same << " in " << name << " at step " << step;
  }
  return testing::AssertionSuccess();
}

Path RepeatStep(const Path& run, int step) {
  Path copy = NewFolder() / "run";
  CopyRun(run, copy, step - 1);
  Config config = CheckpointReader::Open(CheckpointOf(run, step)).value().manifest().config();
  const Arguments plain = {"parallel=", "train.micro_batch_size=", "train.bitwise=false", "train.threads=1",
                           "grid.pictures=0"};
  CHECK_EQ(ApplyOverrides(plain, config), absl::OkStatus());
  const RunOptions options = {.folder = copy, .max_steps = step};
  CHECK_EQ(Train(MakeTask(config, at::kCPU).value(), Job(), options).status(), absl::OkStatus());
  return copy;
}

testing::AssertionResult StepsRepeatInOneProcess(const Path& run, const std::vector<int>& steps) {
  for (const int step : steps) {
    if (testing::AssertionResult same = SameStep(run, RepeatStep(run, step), step); !same) return same;
  }
  return testing::AssertionSuccess();
}

}  // namespace dalle2
