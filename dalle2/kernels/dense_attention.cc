#include "dalle2/kernels/dense_attention.h"

#include <algorithm>
#include <cmath>

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

// Enough to pay for packing the keys, and few enough for the second cache.
constexpr int64_t kTileRows = 132;

// With contiguous rows.
struct View {
  float* data;
  int64_t stride;

  View From(int64_t row) const { return {data + row * stride, stride}; }
  simd::Matrix Plain() const { return {data, stride, 1}; }
  simd::Matrix Transposed() const { return {data, 1, stride}; }
};

// One thread's work on one head of one sample.
class HeadWork {
 public:
  // `inputs` are q, k, v and the bias. `head` counts through the batch.
  HeadWork(const simd::Routines& routines, const Tensors& inputs, int64_t head)
      : routines_(routines),
        sample_(head / inputs[0].size(2)),
        head_(head % inputs[0].size(2)),
        queries_(inputs[0].size(1)),
        keys_(inputs[1].size(1)),
        dim_(inputs[0].size(3)),
        scale_(1 / std::sqrt(static_cast<float>(dim_))),
        q_(Of(inputs[0])),
        k_(Of(inputs[1])),
        v_(Of(inputs[2])),
        bias_(inputs[3].defined() ? inputs[3].data_ptr<float>() + sample_ * keys_ : nullptr),
        scratch_(Scratch(simd::kProductScratch + (2 * kTileRows + dim_) * keys_)),
        weights_{scratch_ + simd::kProductScratch, keys_},
        d_logits_(weights_.From(kTileRows)),
        scaled_keys_{d_logits_.From(kTileRows).data, dim_} {
    for (int64_t key = 0; key < keys_; ++key) Scale(k_.From(key).data, scaled_keys_.From(key).data);
  }

  void Forward(const at::Tensor& out) const {
    for (int64_t first = 0; first < queries_; first += kTileRows) {
      const int64_t rows = FindWeights(first);
      Multiply(rows, dim_, keys_, weights_.Plain(), v_.Plain(), Of(out).From(first), /*adds=*/false);
    }
  }

  // `gradients` are those of q, k and v.
  void Backward(const at::Tensor& d_out, const Tensors& gradients) const {
    const View dk = Of(gradients[1]);
    for (int64_t first = 0; first < queries_; first += kTileRows) {
      const int64_t rows = FindWeights(first);
      const simd::Matrix d_tile = Of(d_out).From(first).Plain();
      Multiply(keys_, dim_, rows, weights_.Transposed(), d_tile, Of(gradients[2]), first > 0);
      Multiply(rows, keys_, dim_, d_tile, v_.Transposed(), d_logits_, /*adds=*/false);
      routines_.pointwise.softmax_back({rows, keys_}, weights_.data, d_logits_.data);
      Multiply(rows, dim_, keys_, d_logits_.Plain(), scaled_keys_.Plain(), Of(gradients[0]).From(first),
               /*adds=*/false);
      Multiply(keys_, dim_, rows, d_logits_.Transposed(), q_.From(first).Plain(), dk, first > 0);
    }
    for (int64_t key = 0; key < keys_; ++key) Scale(dk.From(key).data, dk.From(key).data);
  }

 private:
  View Of(const at::Tensor& x) const {
    return {x.data_ptr<float>() + sample_ * x.stride(0) + head_ * x.stride(2), x.stride(1)};
  }

  void Scale(const float* from, float* to) const {
    std::transform(from, from + dim_, to, [scale = scale_](float x) { return x * scale; });
  }

  void Multiply(int64_t m, int64_t n, int64_t k, simd::Matrix a, simd::Matrix b, View c, bool adds) const {
    routines_.products.multiply({m, n, k, a, b, c.data, c.stride, adds}, scratch_);
  }

  // Of the tile of queries from `first` on. Returns their number.
  int64_t FindWeights(int64_t first) const {
    const int64_t rows = std::min(kTileRows, queries_ - first);
    for (int64_t row = 0; bias_ != nullptr && row < rows; ++row) std::copy_n(bias_, keys_, weights_.From(row).data);
    Multiply(rows, keys_, dim_, q_.From(first).Plain(), scaled_keys_.Transposed(), weights_, bias_ != nullptr);
    routines_.pointwise.softmax({rows, keys_}, weights_.data);
    return rows;
  }

  const simd::Routines& routines_;
  int64_t sample_;
  int64_t head_;
  int64_t queries_;
  int64_t keys_;
  int64_t dim_;
  float scale_;
  View q_;
  View k_;
  View v_;
  const float* bias_;
  float* scratch_;
  // In the scratch.
  View weights_;
  View d_logits_;
  View scaled_keys_;
};

void ForHeads(const Tensors& inputs, const std::function<void(const HeadWork&)>& visit) {
  InShares(inputs[0].size(0) * inputs[0].size(2), 1, [&, &routines = CurrentRoutines()](int64_t first, int64_t end) {
    for (int64_t head = first; head < end; ++head) visit(HeadWork(routines, inputs, head));
  });
}

// Views of q, k and v.
Tensors PartsOf(at::TensorList projections) {
  Tensors parts;
  for (const at::Tensor& projection : projections) {
    // The backward pass of `unbind` makes a copy, even of a single part.
    const Tensors own = projection.size(2) == 1 ? Tensors{projection.squeeze(2)} : projection.unbind(2);
    parts.insert(parts.end(), own.begin(), own.end());
  }
  return parts;
}

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct Dense : torch::autograd::Function<Dense> {
  static at::Tensor forward(AutogradContext* context, at::TensorList projections,
                            const std::optional<at::Tensor>& key_bias) {
    RECORD_FUNCTION("dalle2::DenseAttention", std::vector<c10::IValue>());
    Tensors saved = projections.vec();
    saved.push_back(key_bias.value_or(at::Tensor()));
    context->save_for_backward(saved);
    Tensors inputs = PartsOf(projections);
    inputs.push_back(saved.back());
    at::Tensor out = at::empty(inputs[0].sizes());
    ForHeads(inputs, [&](const HeadWork& work) { work.Forward(out); });
    return out;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    RECORD_FUNCTION("dalle2::DenseAttentionBackward", std::vector<c10::IValue>());
    const Tensors saved = context->get_saved_variables();
    const at::TensorList projections(saved.data(), saved.size() - 1);
    Tensors inputs = PartsOf(projections);
    inputs.push_back(saved.back());
    Tensors results;
    for (const at::Tensor& projection : projections) results.push_back(at::empty(projection.sizes()));
    const Tensors d_parts = PartsOf(results);
    const at::Tensor d_out = gradients[0].contiguous();
    ForHeads(inputs, [&](const HeadWork& work) { work.Backward(d_out, d_parts); });
    results.emplace_back();  // For the bias.
    return results;
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor DenseAttention(const Tensors& projections, const at::Tensor& key_bias) {
  std::optional<at::Tensor> bias;
  if (key_bias.defined()) bias = key_bias.detach().contiguous();
  if (RoutinesFor(projections[0]) != nullptr) {
    Tensors dense;
    for (const at::Tensor& projection : projections) dense.push_back(projection.contiguous());
    return Dense::apply(at::TensorList(dense), bias);
  }
  Tensors qkv = PartsOf(projections);
  for (at::Tensor& part : qkv) part = part.transpose(1, 2);
  if (bias) bias = bias->view({bias->size(0), 1, 1, -1});
  return at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], bias).transpose(1, 2);
}

}  // namespace dalle2
