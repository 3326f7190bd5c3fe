#include "dalle2/distributed/executor.h"

namespace dalle2 {
namespace {

class AutocastScope {
 public:
  explicit AutocastScope(const Executor::Options& options) : type_(options.device.type()) {
    if (options.precision == at::kFloat) return;
    at::autocast::set_autocast_dtype(type_, options.precision);
    at::autocast::set_autocast_enabled(type_, true);
    // Cached casts would outlive the weights' update, and one made without gradients would cut the next pass's.
    at::autocast::set_autocast_cache_enabled(false);
  }
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope() { at::autocast::set_autocast_enabled(type_, false); }

 private:
  at::DeviceType type_;
};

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

Executor::Executor(const Network& network, ParameterStore& store, const Options& options)
    : network_(network), store_(store), options_(options) {
  for (const Block& block : network.blocks()) computed_.insert(block.writes.begin(), block.writes.end());
}

TensorMap Infer(const Network& network, const TensorMap& inputs, const Rng& rng, const Executor::Options& options) {
  const at::NoGradGuard no_grad;
  const AutocastScope autocast(options);
  return network.Run(inputs, rng);
}

TensorMap Executor::Infer(const TensorMap& inputs, const Rng& rng) const {
  return dalle2::Infer(network_, inputs, rng, options_);
}

Tensors Executor::RunBlock(size_t index, const Tensors& inputs, const Rng& rng) const {
  const AutocastScope autocast(options_);
  const Block& block = network_.blocks()[index];
  return block.forward(inputs, rng.Fork(block.name));
}

at::Tensor Executor::Cut(const std::string& name, const at::Tensor& value) const {
  return value.detach().requires_grad_(computed_.contains(name) && value.is_floating_point());
}

void Executor::Accumulate(TensorMap values, const Rng& rng, const LossFn& loss, MicroBatch micro_batch) {
  const std::vector<Block>& blocks = network_.blocks();
  std::vector<Pass> passes(blocks.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    Pass& pass = passes[i];
    pass.inputs = network_.TakeInputs(i, values);
    for (size_t j = 0; j < pass.inputs.size(); ++j) pass.inputs[j] = Cut(blocks[i].reads[j], pass.inputs[j]);
    const at::AutoGradMode keep_graph(!options_.recompute);
    pass.outputs = RunBlock(i, pass.inputs, rng);
    for (size_t j = 0; j < pass.outputs.size(); ++j) values[blocks[i].writes[j]] = pass.outputs[j];
  }

  std::vector<std::string> names;
  Tensors outputs;
  for (auto& [name, value] : values) {
    names.push_back(name);
    outputs.push_back(value = Cut(name, value));
  }
  TensorMap gradients;
  AddByName(names, Differentiate({loss(values)}, {}, outputs), gradients);

  for (size_t i = blocks.size(); i-- > 0;) {
    if (options_.recompute) passes[i].outputs = RunBlock(i, passes[i].inputs, rng);
    Backward(i, std::move(passes[i]), gradients, micro_batch);
  }
}

void Executor::Backward(size_t index, Pass pass, TensorMap& gradients, MicroBatch micro_batch) {
  const Block& block = network_.blocks()[index];
  Tensors outputs;
  Tensors output_gradients;
  for (size_t j = 0; j < block.writes.size(); ++j) {
    const auto gradient = gradients.extract(block.writes[j]);
    if (gradient.empty() || !pass.outputs[j].requires_grad()) continue;
    outputs.push_back(pass.outputs[j]);
    output_gradients.push_back(gradient.mapped());
  }
  for (const NamedParameter& named : block.parameters) pass.inputs.push_back(named.parameter->value);
  const Tensors found = Differentiate(outputs, output_gradients, pass.inputs);
  AddByName(block.reads, found, gradients);
  store_.AddGradients(index, {found.begin() + std::ssize(block.reads), found.end()}, micro_batch);
}

}  // namespace dalle2
