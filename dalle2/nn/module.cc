#include "dalle2/nn/module.h"

#include "dalle2/base/rng.h"

namespace dalle2 {

at::Tensor InitialValue(const NamedParameter& named, uint64_t seed) {
  const Init& init = named.parameter->init;
  std::vector<int64_t> shape = named.parameter->shape;
  if (init.kind == Init::Kind::kConstant) return at::full(shape, init.scale);
  shape[0] /= init.equal_rows;
  const Rng rng = Rng(seed).Fork("weights").Fork(named.name);
  const at::Tensor unit = init.kind == Init::Kind::kUniform ? rng.Uniform(shape).mul_(2).sub_(1) : rng.Normal(shape);
  const at::Tensor value = unit[0].mul_(init.scale);
  return init.equal_rows == 1 ? value : value.repeat_interleave(init.equal_rows, 0);
}

std::vector<NamedParameter> Module::Parameters(const std::string& prefix) {
  const std::string stem = prefix.empty() ? "" : prefix + ".";
  std::vector<NamedParameter> all;
  all.reserve(parameters_.size());
  for (const auto& [name, parameter] : parameters_) all.push_back({stem + name, parameter.get()});
  for (const auto& [name, child] : children_)
    std::ranges::move(child->Parameters(stem + name), std::back_inserter(all));
  return all;
}

const at::Tensor* Module::AddParameter(std::string name, std::vector<int64_t> shape, Init init) {
  parameters_.emplace_back(std::move(name), std::make_unique<Parameter>(Parameter{std::move(shape), init, {}}));
  return &parameters_.back().second->value;
}

const at::Tensor* Module::AddProductParameter(std::string name, std::vector<int64_t> shape, Init init) {
  const at::Tensor* value = AddParameter(std::move(name), std::move(shape), init);
  parameters_.back().second->only_in_products = true;
  return value;
}

}  // namespace dalle2
