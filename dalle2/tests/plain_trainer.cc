#include "dalle2/tests/plain_trainer.h"

#include "dalle2/data/batch.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {

Arguments PlainTrainer::Overrides() {
  return {"train.global_batch_size=12", "optimizer={lr: 0.002 weight_decay: 0.1}", "parallel.bucket_mib=0.004",
          "checkpoint.every_steps=1"};
}

PlainTrainer::PlainTrainer(const Config& config, Rules rules)
    : task_(MakeTask(config, at::kCPU).value()), rules_(std::move(rules)) {
  const TrainingData training_data = task_.open_data(task_.config.data(), "", *GroupOfOne()).value();
  DataIdentity identity;
  EXPECT_OK(training_data.data->Identify(identity));
  training_data.data->UseIdentity(identity);
  const auto source = training_data.data->Open({.global_batch = 12}).value();
  for (int step = 1; step <= kSteps; ++step)
    batches_.push_back(training_data.encode(ToModelInput(source->Next()->tensors, at::kCPU), {}));
}

TensorMap PlainTrainer::InitialState() const {
  TensorMap state;
  for (const NamedParameter& named : task_.network.Parameters()) {
    state["weights/" + named.name] = InitialValue(named, 3);
    for (const char* moment : {"adam_m/", "adam_v/"}) state[moment + named.name] = at::zeros(named.parameter->shape);
  }
  return state;
}

void PlainTrainer::CheckStep(const Path& run, int step, const TensorMap& before, const TensorMap& after) const {
  const double loss = Backward(step, before);
  EXPECT_NEAR(Metric(run).at(step), loss, 2e-5 * loss);
  double squares = 0;
  for (const auto& [name, parameter] : task_.network.Parameters()) {
    if (!RuleOf(name).frozen) squares += parameter->value.grad().square().sum().item<double>();
  }
  const double norm = std::sqrt(squares);
  EXPECT_GT(norm, 0);
  EXPECT_NEAR(Metric(run, "grad_norm").at(step), norm, 2e-5 * norm);

  for (const auto& [name, parameter] : task_.network.Parameters()) {
    SCOPED_TRACE(absl::StrCat("step ", step, ", ", name));
    const Rule rule = RuleOf(name);
    if (rule.frozen) {
      ASSERT_TRUE(at::equal(after.at("weights/" + name), before.at("weights/" + name)));
      for (const char* prefix : {"adam_m/", "adam_v/", "ema/"}) ASSERT_FALSE(after.contains(prefix + name));
      continue;
    }
    const at::Tensor gradient = parameter->value.grad() * std::min(1.0, 0.5 / (norm + 1e-6));
    const at::Tensor& m = after.at("adam_m/" + name);
    const at::Tensor& v = after.at("adam_v/" + name);
    ASSERT_TRUE(Close(m, 0.9 * before.at("adam_m/" + name) + 0.1 * gradient, 1e-4, 1e-4));
    // Second moments are far below that floor. Their roots have the scale of a gradient.
    const at::Tensor expected_v = 0.99 * before.at("adam_v/" + name) + 0.01 * gradient.square();
    ASSERT_TRUE(Close(v.sqrt(), expected_v.sqrt(), 1e-4, 1e-4));
    // Adam makes a full step even of a gradient that is only rounding error. So the update uses the run's moments.
    const at::Tensor update = (m / (1 - std::pow(0.9, step))) / ((v / (1 - std::pow(0.99, step))).sqrt() + 1e-8);
    const double decay = parameter->shape.size() >= 2 ? 1 - rule.lr * rule.weight_decay : 1;
    ASSERT_TRUE(Close(after.at("weights/" + name), decay * before.at("weights/" + name) - rule.lr * update, 1e-5, 1));
  }
}

double PlainTrainer::Backward(int step, const TensorMap& state) const {
  for (const auto& [name, parameter] : task_.network.Parameters())
    parameter->value = state.at("weights/" + name).clone().requires_grad_();
  const Rng rng = Rng(3).Fork("train").ForSamples(12 * (step - 1), 12);
  const auto example = task_.objective->Prepare(batches_[step - 1], rng, step, InferWith(task_.network));
  TensorMap out = task_.network.Run(example.inputs, rng.Fork("network").WithDropout());
  if (task_.config.has_clip()) {
    out.insert({{"all/image_embed", out["image_embed"]},
                {"all/text_embed", out["text_embed"]},
                {"all/index", at::arange(12)}});
  }
  const at::Tensor loss = task_.objective->Loss(out, example.targets).mean();
  loss.backward();
  return loss.item<double>();
}

}  // namespace dalle2
