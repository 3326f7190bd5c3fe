#include "dalle2/model/dalle/positions.h"

#include <numbers>
#include <numeric>
#include <set>

#include "dalle2/base/hash.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

constexpr int64_t kKernel = 5;
constexpr int64_t kTile = 4;  // Squares of this side share their keys in conv_like attention.
constexpr int64_t kBlock = 16;
constexpr int64_t kWindow = 4;  // Blocks.

// A quarter of the blocks before `window`, chosen once and for all.
std::set<int64_t> RandomBlocks(int64_t window) {
  std::vector<int64_t> blocks(window * kWindow);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::sort(blocks, {}, [window](int64_t block) { return Hash(window, block); });
  return {blocks.begin(), blocks.begin() + std::ssize(blocks) / 4};
}

// Its functions take places in the image.
struct Rule {
  std::function<int64_t(int64_t)> group;
  SparseAttention::Sees sees;
};

Rule RuleOf(DalleConfig::Attention type, int64_t side) {
  if (type == DalleConfig::conv_like) {
    return {[side](int64_t i) { return i / side / kTile * side + i % side / kTile; },
            [side](int64_t q, int64_t k) {
              const int64_t left = q % side - k % side;
              return q / side - k / side < kKernel && left >= 0 && left < kKernel;
            }};
  }
  if (type == DalleConfig::sparse) {
    const auto window = [](int64_t i) { return i / (kBlock * kWindow); };
    std::vector<std::set<int64_t>> chosen;
    for (int64_t i = 0; i <= window(side * side); ++i) chosen.push_back(RandomBlocks(i));
    return {window, [window, chosen](int64_t q, int64_t k) {
              return window(q) == window(k) || chosen[window(q)].contains(k / kBlock);
            }};
  }
  const auto line = [side, type](int64_t i) { return type == DalleConfig::axial_row ? i / side : i % side; };
  return {line, [line](int64_t q, int64_t k) { return line(q) == line(k); }};
}

}  // namespace

at::Tensor RotaryAngles(const DalleConfig& config) {
  const int64_t dim = config.dim_head() / 3;
  const int64_t side = config.image_fmap_size();
  const int64_t text = config.text_seq_len() + 1;
  // The image is far from the text in its sequence, and the text far outside the image.
  const auto angles = [](const at::Tensor& of_text, const at::Tensor& of_picture, const at::Tensor& frequencies) {
    return at::outer(at::cat({of_text, of_picture}), frequencies);
  };
  const at::Tensor slow = at::pow(10000, at::arange(dim / 2, at::kFloat) * 2 / dim).reciprocal();
  const at::Tensor fast = at::linspace(1, 5, dim / 2) * std::numbers::pi;
  const at::Tensor outside = at::full({text}, -10.0);
  const at::Tensor line = at::linspace(-1, 1, side);
  return at::cat({angles(at::arange(text, at::kFloat), at::full({side * side}, 8192.0), slow),
                  angles(outside, line.repeat_interleave(side), fast), angles(outside, line.repeat(side), fast)},
                 1);
}

Positions::Positions(const DalleConfig& config) : text_(config.text_seq_len() + 1), side_(config.image_fmap_size()) {
  for (const int number : config.attn_types()) {
    const auto type = static_cast<DalleConfig::Attention>(number);
    if (type == DalleConfig::full || side_ == 1 || patterns_.contains(type)) continue;
    const Rule rule = RuleOf(type, side_);
    std::map<int64_t, std::vector<int64_t>> by_group;
    for (int64_t token = text_; token < length(); ++token) by_group[rule.group(token - text_)].push_back(token);
    SparseAttention::Groups groups;
    for (auto& [group, tokens] : by_group) groups.push_back(std::move(tokens));
    patterns_.try_emplace(type, length(), text_, groups,
                          [&](int64_t q, int64_t k) { return rule.sees(q - text_, k - text_); });
  }
  if (config.rotary_emb()) {
    const at::Tensor angles = RotaryAngles(config);
    cos_ = Constant(angles.cos());
    sin_ = Constant(angles.sin());
  }
  const at::Tensor token = at::arange(length());
  const at::Tensor place = token - text_;
  const at::Tensor above = at::where(place < 0, token - 1, at::where(place < side_, -1, token - side_));
  const at::Tensor neighbours = at::stack({above, at::where((place >= 0) & (place % side_ == 0), -1, token - 1)});
  neighbours_ = Constant(neighbours.clamp_min(0));
  has_neighbour_ = Constant((neighbours >= 0).unsqueeze(2));
}

const SparseAttention* Positions::Pattern(DalleConfig::Attention type) const {
  return patterns_.contains(type) ? &patterns_.at(type) : nullptr;
}

at::Tensor Positions::Rotated(const at::Tensor& x, int64_t first) const {
  const auto rows = [&](const Constant& table) { return table.On(x.device()).narrow(0, first, x.size(-2)); };
  return Rotate(x, rows(cos_), rows(sin_));
}

at::Tensor Positions::Shifted(const at::Tensor& x, const at::Tensor& earlier) const {
  if (x.size(1) == length()) return ShiftTokens(x, text_, side_);
  Tensors parts = earlier.chunk(2, 2);
  for (const int which : {0, 1}) {
    const auto rows = [&](const Constant& table) {
      return table.On(x.device())[which].narrow(0, earlier.size(1) - x.size(1), x.size(1));
    };
    parts[which] = parts[which].index_select(1, rows(neighbours_)) * rows(has_neighbour_);
  }
  parts.push_back(x.slice(2, earlier.size(2)));
  return at::cat(parts, 2);
}

}  // namespace dalle2
