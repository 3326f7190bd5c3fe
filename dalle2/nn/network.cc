#include "dalle2/nn/network.h"

namespace dalle2 {

void Network::Add(Block block) {
  for (const Block& earlier : blocks_) {
    for (const std::string& name : block.writes) CHECK_EQ(std::ranges::count(earlier.writes, name), 0) << name;
  }
  for (const std::string& name : block.reads) last_reader_[name] = blocks_.size();
  blocks_.push_back(std::move(block));
}

std::vector<NamedParameter> Network::Parameters() const {
  std::vector<NamedParameter> all;
  for (const Block& block : blocks_) all.insert(all.end(), block.parameters.begin(), block.parameters.end());
  return all;
}

int64_t Network::ParameterCount() const {
  int64_t count = 0;
  for (const NamedParameter& named : Parameters()) count += named.parameter->size();
  return count;
}

std::optional<size_t> Network::LastReader(const std::string& name) const {
  const auto found = last_reader_.find(name);
  return found == last_reader_.end() ? std::nullopt : std::optional(found->second);
}

Tensors Network::TakeInputs(size_t index, TensorMap& values) const {
  const Block& block = blocks_[index];
  Tensors inputs;
  for (const std::string& name : block.reads) {
    const auto found = values.find(name);
    CHECK(found != values.end()) << block.name << " reads " << name << ", which nothing gave";
    inputs.push_back(found->second);
  }
  for (const std::string& name : block.reads) {
    if (last_reader_.at(name) == index) values.erase(name);
  }
  return inputs;
}

TensorMap Network::Run(TensorMap values, const Rng& rng) const {
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const Block& block = blocks_[i];
    const Tensors outputs = block.forward(TakeInputs(i, values), rng.Fork(block.name));
    for (size_t j = 0; j < block.writes.size(); ++j) values[block.writes[j]] = outputs.at(j);
  }
  return values;
}

}  // namespace dalle2
