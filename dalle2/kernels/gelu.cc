#include "dalle2/kernels/gelu.h"

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

// Each block of rows has its own sum for the bias, so the gradient does not depend on the number of threads.
constexpr int64_t kBlockRows = 32;

int64_t RowsOf(const at::Tensor& x) { return x.numel() / x.size(-1); }
int64_t BlocksOf(const at::Tensor& x) { return (RowsOf(x) + kBlockRows - 1) / kBlockRows; }
float* Of(const at::Tensor& x, int64_t block) { return x.data_ptr<float>() + block * kBlockRows * x.size(-1); }

void ForBlocks(const at::Tensor& like, const std::function<void(simd::Rows rows, int64_t block)>& visit) {
  InShares(BlocksOf(like), 1, [&](int64_t first, int64_t end) {
    for (int64_t block = first; block < end; ++block)
      visit({std::min(kBlockRows, RowsOf(like) - block * kBlockRows), like.size(-1)}, block);
  });
}

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct BiasedGelu : torch::autograd::Function<BiasedGelu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& bias) {
    RECORD_FUNCTION("dalle2::TanhGelu", PassesOver(x, 2));
    context->save_for_backward({x, bias});
    at::Tensor y = at::empty(x.sizes());
    ForBlocks(x, [&, gelu = CurrentRoutines().pointwise.tanh_gelu](simd::Rows rows, int64_t block) {
      gelu(rows, Of(x, block), Of(y, block), bias.data_ptr<float>());
    });
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& bias = saved[1];
    const at::Tensor dy = gradients[0].contiguous();
    const at::Tensor dx = at::empty(x.sizes());
    const at::Tensor d_biases = at::zeros({BlocksOf(x), x.size(-1)});
    RECORD_FUNCTION("dalle2::TanhGeluBackward", PassesOver(x, 3));
    ForBlocks(x, [&, back = CurrentRoutines().pointwise.tanh_gelu_back](simd::Rows rows, int64_t block) {
      float* d_bias = d_biases.data_ptr<float>() + block * rows.width;
      back(rows, Of(x, block), Of(dy, block), Of(dx, block), bias.data_ptr<float>(), d_bias);
    });
    return {dx, d_biases.sum(0)};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor LinearGelu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  if (RoutinesFor(x) == nullptr) return at::gelu(at::linear(x, weight, bias), "tanh");
  return BiasedGelu::apply(at::linear(x, weight).contiguous(), bias.contiguous());
}

}  // namespace dalle2
