#include "dalle2/distributed/parallel/executor.h"

#include "absl/cleanup/cleanup.h"
#include "c10/core/AutogradState.h"
#include "dalle2/base/timeline.h"
#include "dalle2/nn/autocast.h"

namespace dalle2 {
namespace {

using enum ParameterStore::Direction;

// The gradient for each of `inputs`. It is undefined where one needs none or has no effect.
Tensors Differentiate(const Tensors& outputs, const Tensors& output_gradients, const Tensors& inputs) {
  Tensors wanted;
  std::ranges::copy_if(inputs, std::back_inserter(wanted), [](const at::Tensor& x) { return x.requires_grad(); });
  Tensors result(inputs.size());
  if (outputs.empty() || wanted.empty()) return result;
  const Tensors found = torch::autograd::grad(outputs, wanted, output_gradients, /*retain_graph=*/false,
                                              /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (inputs[i].requires_grad()) result[i] = found[next++];
  }
  return result;
}

void AddByName(const std::vector<std::string>& names, const Tensors& gradients, TensorMap& sums) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (!gradients[i].defined()) continue;
    at::Tensor& sum = sums[names[i]];
    sum = sum.defined() ? sum + gradients[i] : gradients[i];
  }
}

}  // namespace

Executor::Executor(const Network& network, BlockRange blocks, Communicator& pipeline, ParameterStore& store,
                   const Options& options, Freezing freezing)
    : network_(network),
      blocks_(blocks),
      pipeline_(pipeline),
      store_(store),
      options_(options),
      freezing_(std::move(freezing)),
      incoming_(TensorsCrossingBoundary(network, blocks.begin)),
      outgoing_(TensorsCrossingBoundary(network, blocks.end)),
      outputs_(TensorsCrossingBoundary(network, network.blocks().size())) {
  for (const Block& block : network.blocks()) block_output_names_.insert(block.writes.begin(), block.writes.end());
}

TensorMap Infer(const Network& network, const TensorMap& inputs, const Rng& rng, const Executor::Options& options) {
  const at::NoGradGuard no_grad;
  const AutocastScope autocast(options.device, options.precision);
  return network.Run(inputs, rng);
}

// Sends the tensors `names` from `send` to the stage at `offset` from this one, and receives them into `receive`.
// Either may be null. It does nothing if there is no such stage.
void Executor::Exchange(int offset, const std::vector<std::string>& names, TensorMap* send, TensorMap* receive) const {
  const int peer = pipeline_.rank() + offset;
  if (peer < 0 || peer >= pipeline_.size()) return;
  const TimeSpan span("communication", "pipeline");
  ExchangeValues(pipeline_, peer, names, options_.device, send, receive);
}

TensorMap Executor::Infer(TensorMap values, const Rng& rng) const {
  const at::NoGradGuard no_grad;
  Exchange(-1, incoming_, nullptr, &values);
  for (size_t i = blocks_.begin; i < blocks_.end; ++i) {
    store_.Acquire(i, kForward);
    const Tensors outputs = RunBlock(i, network_.TakeInputs(i, values), rng);
    store_.Release(i, kForward);
    for (size_t j = 0; j < outputs.size(); ++j) values[network_.blocks()[i].writes[j]] = outputs[j];
  }
  Exchange(1, outgoing_, &values, nullptr);
  // The last stage's outputs are passed back through the pipeline, so that all stages have them.
  Exchange(1, outputs_, nullptr, &values);
  TensorMap outputs;
  for (const std::string& name : outputs_) outputs[name] = values.at(name);
  Exchange(-1, outputs_, &values, nullptr);
  return outputs;
}

Tensors Executor::RunPass(const std::function<Tensors()>& pass) const {
  if (!hooks_.run_pass) return pass();
  Tensors results;
  hooks_.run_pass([&] { results = pass(); });
  return results;
}

Tensors Executor::RunBlock(size_t index, const Tensors& inputs, const Rng& rng) const {
  const AutocastScope autocast(options_.device, options_.precision);
  const Block& block = network_.blocks()[index];
  const TimeSpan span("forward", block.name);
  return RunPass([&] { return block.forward(inputs, rng.Fork(block.name)); });
}

at::Tensor Executor::DetachAsLeaf(const std::string& name, const at::Tensor& value) const {
  const bool needs_gradient = block_output_names_.contains(name) && !freezing_.IsConstant(name);
  return value.detach().requires_grad_(needs_gradient && value.is_floating_point());
}

void Executor::Accumulate(int count, const std::function<Work(int)>& make_work) {
  RunSchedule(count, make_work, std::bind_front(&ParameterStore::AddGradients, &store_));
}

void Executor::Probe(Work work, const std::function<void(const Tensors&)>& inspect) {
  const auto take_work = [&](int /*index*/) { return std::move(work); };
  RunSchedule(1, take_work, [&](size_t, const Tensors& gradients, MicroBatch) { inspect(gradients); });
}

void Executor::RunSchedule(int count, const std::function<Work(int)>& make_work, const GradientSink& sink) {
  // Run backward on this thread. By default autograd uses a worker thread for each device, which would cost two thread
  // switches for each block.
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore = [&, was = autograd.get_multithreading_enabled()] {
    autograd.set_multithreading_enabled(was);
  };
  autograd.set_multithreading_enabled(false);

  // The schedule is 1F1B. A stage sends activations to the next stage and receives gradients from it, and does the
  // reverse with the previous stage. An action computes or sends micro-batch `current`, and may receive `arriving`.
  std::vector<MicroBatchState> states(count);
  for (const auto& [kind, current, arriving] : Schedule(pipeline_.rank(), pipeline_.size(), count)) {
    const auto field_or_null = [&](int index, TensorMap MicroBatchState::* member) {
      return index == Action::kNone ? nullptr : &(states[index].*member);
    };
    if (kind == Action::Kind::kForward) Forward(make_work(current), states[current]);
    if (kind == Action::Kind::kBackward)
      Backward(states[current], {current, count, states[current].work->is_filler}, sink);
    if (kind == Action::Kind::kExchangeWithNext)
      Exchange(1, outgoing_, field_or_null(current, &MicroBatchState::values),
               field_or_null(arriving, &MicroBatchState::gradients));
    if (kind == Action::Kind::kExchangeWithPrevious)
      Exchange(-1, incoming_, field_or_null(current, &MicroBatchState::gradients),
               field_or_null(arriving, &MicroBatchState::values));
  }
}

void Executor::Forward(Work made, MicroBatchState& state) const {
  TensorMap& values = state.values;
  values.merge(made.inputs);
  const Work& work = state.work.emplace(std::move(made));
  for (size_t i = blocks_.begin; i < blocks_.end; ++i) {
    const Block& block = network_.blocks()[i];
    Pass& pass = state.passes.emplace_back(Pass{.inputs = network_.TakeInputs(i, values)});
    for (size_t j = 0; j < pass.inputs.size(); ++j) pass.inputs[j] = DetachAsLeaf(block.reads[j], pass.inputs[j]);
    const at::AutoGradMode keep_graph(!options_.recompute && freezing_.RunsBackward(i));
    store_.Acquire(i, kForward);
    pass.outputs = RunBlock(i, pass.inputs, work.rng);
    store_.Release(i, kForward);
    for (size_t j = 0; j < pass.outputs.size(); ++j) values[block.writes[j]] = pass.outputs[j];
    if (!freezing_.RunsBackward(i)) pass = {};
  }
}

void Executor::Backward(MicroBatchState& state, MicroBatch micro_batch, const GradientSink& sink) {
  const Work work = *std::exchange(state.work, std::nullopt);
  if (blocks_.end == network_.blocks().size()) {
    TensorMap named;
    Tensors outputs;
    for (const std::string& name : outputs_) outputs.push_back(named[name] = DetachAsLeaf(name, state.values.at(name)));
    AddByName(outputs_, Differentiate({work.loss(named)}, {}, outputs), state.gradients);
  }
  state.values.clear();
  for (size_t i = blocks_.end; i-- > blocks_.begin; state.passes.pop_back()) {
    Pass& pass = state.passes.back();
    store_.Acquire(i, kBackward);
    Tensors gradients;
    if (freezing_.RunsBackward(i)) {
      if (options_.recompute) pass.outputs = RunBlock(i, pass.inputs, work.rng);
      gradients = BackwardBlock(i, std::move(pass), state.gradients);
    }
    store_.Release(i, kBackward);
    if (hooks_.edit_gradients) hooks_.edit_gradients(gradients);
    sink(i, gradients, micro_batch);
  }
}

// Returns the gradients of the block's trained parameters. In `gradients`, it removes those of the block's outputs,
// and adds those of its inputs.
Tensors Executor::BackwardBlock(size_t index, Pass pass, TensorMap& gradients) const {
  const Block& block = network_.blocks()[index];
  const TimeSpan span("backward", block.name);
  Tensors outputs;
  Tensors output_gradients;
  for (size_t j = 0; j < block.writes.size(); ++j) {
    const auto gradient = gradients.extract(block.writes[j]);
    if (gradient.empty() || !pass.outputs[j].requires_grad()) continue;
    outputs.push_back(pass.outputs[j]);
    output_gradients.push_back(gradient.mapped());
  }
  for (const NamedParameter& named : block.parameters) {
    if (!freezing_.IsFrozen(named.name)) pass.inputs.push_back(named.parameter->value);
  }
  const Tensors found = RunPass([&] { return Differentiate(outputs, output_gradients, pass.inputs); });
  AddByName(block.reads, found, gradients);
  return {found.begin() + std::ssize(block.reads), found.end()};
}

}  // namespace dalle2
