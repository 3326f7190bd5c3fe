#include "dalle2/distributed/parallel/pipeline.h"

namespace dalle2 {
namespace {

// A value's type or -1, whether it is channels-last, its number of dimensions, and its sizes.
constexpr int64_t kHeaderLength = 3 + 8;

at::Tensor AsSent(const at::Tensor& value, bool channels_last) {
  return (channels_last ? value.permute({0, 2, 3, 1}) : value).contiguous();
}

}  // namespace

std::vector<BlockRange> BalanceStages(const std::vector<double>& block_costs, int stages) {
  const size_t count = block_costs.size();
  // For the first `end` blocks in `stage` + 1 stages: the largest cost, and where the last stage begins.
  std::vector best(stages, std::vector<std::pair<double, size_t>>(count + 1, {INFINITY, 0}));
  for (int stage = 0; stage < stages; ++stage) {
    for (size_t end = 1; end <= count; ++end) {
      double cost = 0;
      for (size_t begin = end; begin-- > 0;) {
        cost += block_costs[begin];
        if (stage > 0 || begin == 0)
          best[stage][end] =
              std::min(best[stage][end], {std::max(cost, stage == 0 ? 0 : best[stage - 1][begin].first), begin});
      }
    }
  }
  std::vector<BlockRange> ranges(stages);
  for (size_t stage = stages, end = count; stage-- > 0; end = ranges[stage].begin)
    ranges[stage] = {best[stage][end].second, end};
  return ranges;
}

std::vector<std::string> TensorsCrossingBoundary(const Network& network, size_t cut) {
  std::vector<std::string> names;
  for (size_t i = 0; i < cut; ++i) {
    std::ranges::copy_if(network.blocks()[i].writes, std::back_inserter(names),
                         [&](const std::string& name) { return network.LastReader(name).value_or(cut) >= cut; });
  }
  return names;
}

std::vector<Action> Schedule(int stage, int stages, int micro_batches) {
  using enum Action::Kind;
  constexpr int kNone = Action::kNone;
  const int ahead = std::min(stages - 1 - stage, micro_batches);
  std::vector<Action> actions;
  for (int i = 0; i < ahead; ++i)
    actions.insert(actions.end(), {{kExchangeWithPrevious, kNone, i}, {kForward, i}, {kExchangeWithNext, i}});
  if (ahead < micro_batches) actions.push_back({kExchangeWithPrevious, kNone, ahead});
  for (int i = ahead; i < micro_batches; ++i) {
    actions.insert(actions.end(), {{kForward, i},
                                   {kExchangeWithNext, i, i - ahead},
                                   {kBackward, i - ahead},
                                   {kExchangeWithPrevious, i - ahead, i + 1 < micro_batches ? i + 1 : kNone}});
  }
  for (int i = micro_batches - ahead; i < micro_batches; ++i)
    actions.insert(actions.end(), {{kExchangeWithNext, kNone, i}, {kBackward, i}, {kExchangeWithPrevious, i}});
  std::erase_if(actions, [&](const Action& action) {
    return (action.kind == kExchangeWithPrevious && stage == 0) ||
           (action.kind == kExchangeWithNext && stage + 1 == stages);
  });
  return actions;
}

void ExchangeValues(Communicator& pipeline, int peer, const std::vector<std::string>& names, at::Device device,
                    TensorMap* out, TensorMap* in) {
  // The shapes go first, between the hosts, which know them without waiting for their devices.
  const at::Tensor own = at::full({std::ssize(names), kHeaderLength}, -1, at::kLong);
  const at::Tensor theirs = at::empty_like(own);
  Tensors sent;
  for (int64_t i = 0; out != nullptr && i < std::ssize(names); ++i) {
    const auto entry = out->extract(names[i]);
    if (entry.empty()) continue;
    const at::Tensor value = entry.mapped().detach();
    const bool channels_last = value.dim() == 4 && value.stride(1) == 1;
    const at::Tensor dense = AsSent(value, channels_last);
    std::vector<int64_t> header = {static_cast<int64_t>(value.scalar_type()), channels_last ? 1 : 0, dense.dim()};
    header.insert(header.end(), dense.sizes().begin(), dense.sizes().end());
    own[i].narrow(0, 0, std::ssize(header)).copy_(at::tensor(header));
    if (dense.numel() > 0) sent.push_back(dense);
  }
  pipeline.Exchange(peer, Tensors(out == nullptr ? 0 : 1, own), Tensors(in == nullptr ? 0 : 1, theirs));
  Tensors received;
  for (int64_t i = 0; in != nullptr && i < std::ssize(names); ++i) {
    const int64_t* header = theirs.data_ptr<int64_t>() + i * kHeaderLength;
    if (header[0] < 0) continue;
    const at::Tensor dense = at::empty(at::IntArrayRef(header + 3, header[2]),
                                       at::TensorOptions(device).dtype(static_cast<at::ScalarType>(header[0])));
    (*in)[names[i]] = header[1] == 1 ? dense.permute({0, 3, 1, 2}) : dense;
    if (dense.numel() > 0) received.push_back(dense);
  }
  pipeline.Exchange(peer, sent, received);
}

}  // namespace dalle2
