#include "dalle2/kernels/tiled_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {

struct AttentionTiles {
  // Rows of a tile, with keys of their own.
  struct Block {
    int64_t first;
    int64_t rows;
    std::vector<int64_t> keys;
  };
  // Its weights are [queries, shared + own]: all of the first `shared` tokens, and then each block's keys.
  struct Tile {
    int64_t shared;
    int64_t own = 0;
    std::vector<int64_t> queries;
    std::vector<Block> blocks;
    std::vector<float> bias;  // [queries, own]: 0 or minus infinity.
    int64_t offset = 0;       // Among a head's weights.

    int64_t rows() const { return std::ssize(queries); }
    int64_t width() const { return shared + own; }
  };

  std::vector<Tile> tiles;
  int64_t weights = 0;  // Of a head.
};

namespace {

using torch::autograd::AutogradContext;
using Block = AttentionTiles::Block;
using Tile = AttentionTiles::Tile;
using Tokens = std::span<const int64_t>;

// Enough to pay for packing the shared keys, and few enough for the second cache.
constexpr int64_t kTileRows = 192;
// The prefix is cut finer, since half of each block on its diagonal is masked.
constexpr int64_t kPrefixRows = 66;

// With contiguous rows.
struct View {
  float* data;
  int64_t stride;

  View From(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
  float* operator[](int64_t row) const { return data + row * stride; }
  simd::Matrix Plain() const { return {data, stride, 1}; }
  simd::Matrix Transposed() const { return {data, 1, stride}; }
};

// `head` counts through the batch.
View HeadOf(const at::Tensor& x, int64_t head) {
  return {x.data_ptr<float>() + head / x.size(1) * x.stride(0) + head % x.size(1) * x.stride(1), x.stride(2)};
}

struct Head {
  View q;
  View k;
  View v;
};

Head HeadOf(const Tensors& qkv, int64_t head) {
  return {HeadOf(qkv[0], head), HeadOf(qkv[1], head), HeadOf(qkv[2], head)};
}

// One thread's work on one tile.
class TileWork {
 public:
  TileWork(const simd::Routines& routines, const Tile& tile, int64_t dim, float* head_weights)
      : routines_(routines),
        tile_(tile),
        dim_(dim),
        scale_(1 / std::sqrt(static_cast<float>(dim))),
        weights_{head_weights + tile.offset, tile.width()},
        scratch_(Scratch(simd::kProductScratch + (3 * tile.rows() + tile.own) * dim + tile.rows() * tile.width())),
        queries_{scratch_ + simd::kProductScratch, dim},
        of_out_(queries_.From(tile.rows())),
        result_(of_out_.From(tile.rows())),
        keys_(result_.From(tile.rows())),
        of_logits_{keys_[tile.own], tile.width()} {}

  void Forward(const Head& in, View out) const {
    Gather(in.q, tile_.queries, queries_, scale_);
    for (int64_t row = 0; row < tile_.rows(); ++row)
      std::copy_n(&tile_.bias[row * tile_.own], tile_.own, weights_[row] + tile_.shared);
    Score(queries_, in.k, weights_);
    routines_.pointwise.softmax({tile_.rows(), tile_.width()}, weights_.data);
    Mix(weights_, in.v, out, 1);
  }

  // It adds to the gradients of k and v.
  void Backward(const Head& in, View of_out, const Head& of_in) const {
    Gather(in.q, tile_.queries, queries_, scale_);
    Gather(of_out, tile_.queries, of_out_, 1);
    for (int64_t row = 0; row < tile_.rows(); ++row) std::fill_n(of_logits_[row] + tile_.shared, tile_.own, 0);
    Score(of_out_, in.v, of_logits_);
    routines_.pointwise.softmax_back({tile_.rows(), tile_.width()}, weights_.data, of_logits_.data);
    Mix(of_logits_, in.k, of_in.q, scale_);
    Spread(of_logits_, queries_, of_in.k);
    Spread(weights_, of_out_, of_in.v);
  }

 private:
  void Multiply(int64_t m, int64_t n, int64_t k, simd::Matrix a, simd::Matrix b, View c, bool adds) const {
    if (m * n * k > 0) routines_.products.multiply({m, n, k, a, b, c.data, c.stride, adds}, scratch_);
  }

  void Gather(View from, Tokens tokens, View to, float factor) const {
    for (int64_t i = 0; i < std::ssize(tokens); ++i)
      std::transform(from[tokens[i]], from[tokens[i]] + dim_, to[i], [factor](float x) { return x * factor; });
  }

  // Each of `rows` times each key that it has a column for. That is added to the blocks' own columns.
  void Score(View rows, View keys, View scores) const {
    Multiply(tile_.rows(), tile_.shared, dim_, rows.Plain(), keys.Transposed(), scores, /*adds=*/false);
    for (const Block& block : tile_.blocks) {
      Gather(keys, block.keys, keys_, 1);
      Multiply(block.rows, std::ssize(block.keys), dim_, rows.From(block.first).Plain(), keys_.Transposed(),
               scores.From(block.first, tile_.shared), /*adds=*/true);
    }
  }

  // Gives each query the sum of `values` by its weights, times `factor`.
  void Mix(View weights, View values, View to, float factor) const {
    Multiply(tile_.rows(), dim_, tile_.shared, weights.Plain(), values.Plain(), result_, /*adds=*/false);
    for (const Block& block : tile_.blocks) {
      Gather(values, block.keys, keys_, 1);
      Multiply(block.rows, dim_, std::ssize(block.keys), weights.From(block.first, tile_.shared).Plain(), keys_.Plain(),
               result_.From(block.first), /*adds=*/tile_.shared > 0);
    }
    for (int64_t i = 0; i < tile_.rows(); ++i)
      std::transform(result_[i], result_[i] + dim_, to[tile_.queries[i]], [factor](float x) { return x * factor; });
  }

  // Adds to each key the sum of `rows` by its weights.
  void Spread(View weights, View rows, View to) const {
    Multiply(tile_.shared, dim_, tile_.rows(), weights.Transposed(), rows.Plain(), to, /*adds=*/true);
    for (const Block& block : tile_.blocks) {
      Multiply(std::ssize(block.keys), dim_, block.rows, weights.From(block.first, tile_.shared).Transposed(),
               rows.From(block.first).Plain(), keys_, /*adds=*/false);
      for (int64_t i = 0; i < std::ssize(block.keys); ++i)
        std::transform(keys_[i], keys_[i] + dim_, to[block.keys[i]], to[block.keys[i]], std::plus<>());
    }
  }

  const simd::Routines& routines_;
  const Tile& tile_;
  int64_t dim_;
  float scale_;
  View weights_;
  float* scratch_;
  // In the scratch.
  View queries_;
  View of_out_;
  View result_;
  View keys_;
  View of_logits_;
};

at::Tensor WithContiguousRows(const at::Tensor& x) { return x.stride(3) == 1 ? x : x.contiguous(); }

// Lets an autograd context keep the tiles.
struct KeptTiles : torch::CustomClassHolder {
  explicit KeptTiles(std::shared_ptr<const AttentionTiles> kept) : plan(std::move(kept)) {}

  std::shared_ptr<const AttentionTiles> plan;
};

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct Tiled : torch::autograd::Function<Tiled> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            const std::shared_ptr<const AttentionTiles>& plan) {
    RECORD_FUNCTION("dalle2::AttendByTiles", std::vector<c10::IValue>());
    const Tensors qkv = {q, k, v};
    at::Tensor out = at::empty({q.size(0), q.size(2), q.size(1), q.size(3)});
    const at::Tensor by_head = out.transpose(1, 2);
    const at::Tensor weights = at::empty({q.size(0) * q.size(1), plan->weights});
    const int64_t tiles = std::ssize(plan->tiles);
    InShares(weights.size(0) * tiles, 1, [&, &routines = CurrentRoutines()](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) {
        const int64_t head = i / tiles;
        TileWork(routines, plan->tiles[i % tiles], q.size(3), weights.data_ptr<float>() + head * plan->weights)
            .Forward(HeadOf(qkv, head), HeadOf(by_head, head));
      }
    });
    context->save_for_backward({q, k, v, weights});
    context->saved_data["tiles"] = c10::IValue::make_capsule(c10::make_intrusive<KeptTiles>(plan));
    return out;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    RECORD_FUNCTION("dalle2::AttendByTilesBackward", std::vector<c10::IValue>());
    const Tensors saved = context->get_saved_variables();
    const AttentionTiles& plan = *static_cast<const KeptTiles&>(*context->saved_data["tiles"].toCapsule()).plan;
    const at::Tensor of_out = WithContiguousRows(gradients[0].transpose(1, 2));
    Tensors results = {at::empty(of_out.sizes()), at::empty(of_out.sizes()), at::empty(of_out.sizes()), {}};
    InShares(saved[3].size(0), 1, [&, &routines = CurrentRoutines()](int64_t first, int64_t end) {
      for (int64_t head = first; head < end; ++head) {
        const Head of_in = HeadOf(results, head);
        for (const View sums : {of_in.k, of_in.v}) std::fill_n(sums.data, of_out.size(2) * of_out.size(3), 0);
        for (const Tile& tile : plan.tiles) {
          TileWork(routines, tile, of_out.size(3), saved[3].data_ptr<float>() + head * plan.weights)
              .Backward(HeadOf(saved, head), HeadOf(of_out, head), of_in);
        }
      }
    });
    return results;
  }
};
// NOLINTEND(readability-identifier-naming)

void AddBlock(int64_t shared, Tokens queries, Tokens keys, std::vector<Tile>& tiles) {
  if (tiles.empty() || tiles.back().shared != shared || tiles.back().rows() + std::ssize(queries) > kTileRows)
    tiles.push_back({.shared = shared});
  Tile& tile = tiles.back();
  tile.blocks.push_back({tile.rows(), std::ssize(queries), {keys.begin(), keys.end()}});
  tile.queries.insert(tile.queries.end(), queries.begin(), queries.end());
  tile.own = std::max(tile.own, std::ssize(keys));
}

}  // namespace

std::shared_ptr<const AttentionTiles> PlanAttentionTiles(const at::Tensor& mask, int64_t prefix,
                                                         const std::vector<std::vector<int64_t>>& groups,
                                                         const std::vector<std::vector<int64_t>>& keys) {
  const auto plan = std::make_shared<AttentionTiles>();
  for (int64_t first = 0; first < prefix; first += kPrefixRows) {
    std::vector<int64_t> run(std::min(kPrefixRows, prefix - first));
    std::iota(run.begin(), run.end(), first);
    AddBlock(first, run, run, plan->tiles);
  }
  for (size_t i = 0; i < groups.size(); ++i) AddBlock(prefix, groups[i], keys[i], plan->tiles);

  const auto seen = mask.accessor<bool, 2>();
  for (Tile& tile : plan->tiles) {
    tile.offset = std::exchange(plan->weights, plan->weights + tile.rows() * tile.width());
    tile.bias.assign(tile.rows() * tile.own, -INFINITY);
    for (const Block& block : tile.blocks) {
      for (int64_t row = block.first; row < block.first + block.rows; ++row) {
        for (int64_t i = 0; i < std::ssize(block.keys); ++i) {
          if (seen[tile.queries[row]][block.keys[i]]) tile.bias[row * tile.own + i] = 0;
        }
      }
    }
  }
  return plan;
}

at::Tensor AttendByTiles(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         const std::shared_ptr<const AttentionTiles>& tiles) {
  // It comes token by token, as the next layer reads it.
  return Tiled::apply(WithContiguousRows(q), WithContiguousRows(k), WithContiguousRows(v), tiles).transpose(1, 2);
}

}  // namespace dalle2
