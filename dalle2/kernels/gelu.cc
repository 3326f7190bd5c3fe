#include "dalle2/kernels/gelu.h"

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

constexpr int64_t kLeastShare = 8192;

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct Gelu : torch::autograd::Function<Gelu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    RECORD_FUNCTION("dalle2::TanhGelu", PassesOver(x, 2));
    context->save_for_backward({x});
    at::Tensor y = at::empty(x.sizes());
    InShares(x.numel(), kLeastShare, [&, gelu = CurrentRoutines().pointwise.tanh_gelu](int64_t first, int64_t end) {
      gelu(end - first, x.data_ptr<float>() + first, y.data_ptr<float>() + first);
    });
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor dy = gradients[0].contiguous();
    const at::Tensor dx = at::empty(x.sizes());
    RECORD_FUNCTION("dalle2::TanhGeluBackward", PassesOver(x, 3));
    InShares(
        x.numel(), kLeastShare, [&, back = CurrentRoutines().pointwise.tanh_gelu_back](int64_t first, int64_t end) {
          back(end - first, x.data_ptr<float>() + first, dy.data_ptr<float>() + first, dx.data_ptr<float>() + first);
        });
    return {dx};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor TanhGelu(const at::Tensor& x) {
  return RoutinesFor(x) == nullptr ? at::gelu(x, "tanh") : Gelu::apply(x.contiguous());
}

}  // namespace dalle2
