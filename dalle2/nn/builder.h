// Strings the blocks of a convolutional network together.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dalle2/nn/module.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

class MapBuilder {
 protected:
  using Names = std::vector<std::string>;

  // A feature map: the name of its value, which is that of the block that writes it, and its channels.
  struct Map {
    std::string name;
    int64_t channels;
  };

  static at::Tensor ConcatChannels(const Tensors& maps) {
    return (maps.size() == 1 ? maps[0] : at::cat(maps, 1)).contiguous(at::MemoryFormat::ChannelsLast);
  }

  // The first `count` of `in`, of which all but the first are multiplied by `skip_scale`.
  static at::Tensor ConcatSkips(const Tensors& in, size_t count, double skip_scale) {
    Tensors maps = {in[0]};
    for (size_t i = 1; i < count; ++i) maps.push_back(skip_scale == 1 ? in[i] : in[i] * skip_scale);
    return ConcatChannels(maps);
  }

  // The maps' names, and their channels together.
  static std::pair<Names, int64_t> Joined(const std::vector<Map>& parts) {
    std::pair<Names, int64_t> all;
    for (const Map& part : parts) {
      all.first.push_back(part.name);
      all.second += part.channels;
    }
    return all;
  }

  // A module from one map to another, on the concatenation of `reads`.
  template <typename M, typename... Arguments>
  Map Layer(const std::string& name, const Names& reads, int64_t channels, const Arguments&... arguments) {
    const auto module = std::make_shared<M>(arguments...);
    return AddBlock(name, name, module, reads, channels,
                    [module](const Tensors& in) { return module->Forward(ConcatChannels(in)); });
  }

  // The same for the last one, which writes `output`.
  template <typename M, typename... Arguments>
  void LastLayer(const std::string& name, const Names& reads, const Arguments&... arguments) {
    const auto module = std::make_shared<M>(arguments...);
    const auto forward = [module](const Tensors& in, const Rng&) {
      return Tensors{module->Forward(ConcatChannels(in))};
    };
    network_.Add({name, reads, {"output"}, forward, module->Parameters(name), module});
  }

  Map AddBlock(const std::string& name, const std::string& prefix, const std::shared_ptr<Module>& module,
               const Names& reads, int64_t channels, std::function<at::Tensor(const Tensors&)> function) {
    const auto forward = [function = std::move(function)](const Tensors& in, const Rng&) {
      return Tensors{function(in)};
    };
    network_.Add({name, reads, {name}, forward, module->Parameters(prefix), module});
    return {name, channels};
  }

  Network network_;
};

}  // namespace dalle2
