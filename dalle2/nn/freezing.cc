#include "dalle2/nn/freezing.h"

#include "dalle2/nn/patterns.h"

namespace dalle2 {

Freezing::Freezing(const Network& network, const std::vector<std::string>& patterns) {
  for (const auto& [name, parameter] : network.Parameters()) {
    if (!Selects(patterns, name)) continue;
    parameters_.insert(name);
    count_ += parameter->size();
  }
  if (parameters_.empty()) return;

  std::set<std::string> trained_values;  // The values that depend on a trained parameter.
  const auto is_trained = [&](const NamedParameter& named) { return !IsFrozen(named.name); };
  const auto needs_gradient = [&](const std::string& value) { return trained_values.contains(value); };
  for (size_t i = 0; i < network.blocks().size(); ++i) {
    const Block& block = network.blocks()[i];
    if (std::ranges::any_of(block.parameters, is_trained) || std::ranges::any_of(block.reads, needs_gradient)) {
      trained_values.insert(block.writes.begin(), block.writes.end());
    } else {
      constant_blocks_.insert(i);
      constant_values_.insert(block.writes.begin(), block.writes.end());
    }
  }
}

}  // namespace dalle2
