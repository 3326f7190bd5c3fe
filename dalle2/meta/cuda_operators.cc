#include "dalle2/meta/cuda_operators.h"

#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using Three = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
using Wanted = std::array<bool, 3>;
using torch::autograd::AutogradContext;

at::Tensor Floats(at::IntArrayRef shape, const at::Tensor& like) {
  return at::empty(shape, like.options().dtype(at::kFloat));
}

at::Tensor GradientOf(const OptionalTensor& parameter, bool wanted) {
  return wanted ? at::empty_like(*parameter) : at::Tensor();
}

// cuDNN runs channels-last if either is, and then copies the other.
at::MemoryFormat FormatOf(const at::Tensor& x, const at::Tensor& weight) {
  constexpr at::MemoryFormat kLast = at::MemoryFormat::ChannelsLast;
  return x.suggest_memory_format() == kLast || weight.suggest_memory_format() == kLast ? kLast
                                                                                       : at::MemoryFormat::Contiguous;
}

at::Tensor Convolution(const at::Tensor& x, const at::Tensor& weight, const OptionalTensor& /*bias*/,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef /*dilation*/, bool transposed,
                       at::IntArrayRef /*output_padding*/, int64_t groups) {
  const at::MemoryFormat format = FormatOf(x, weight);
  const Tensors copies = {x.contiguous(format), weight.contiguous(format)};
  std::vector<int64_t> shape = {x.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (const size_t axis : {0, 1}) {
    const int64_t step = stride[std::min(axis, stride.size() - 1)];
    const int64_t overhang = weight.sizes()[2 + axis] - 2 * padding[std::min(axis, padding.size() - 1)];
    const int64_t side = x.sizes()[2 + axis];
    shape.push_back(transposed ? (side - 1) * step + overhang : (side - overhang) / step + 1);
  }
  return at::empty(shape, x.options(), format);
}

Three ConvolutionBackward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                          at::OptionalIntArrayRef /*bias_shape*/, at::IntArrayRef /*stride*/,
                          at::IntArrayRef /*padding*/, at::IntArrayRef /*dilation*/, bool /*transposed*/,
                          at::IntArrayRef /*output_padding*/, int64_t /*groups*/, Wanted wanted) {
  const at::MemoryFormat format = FormatOf(x, weight);
  const Tensors copies = {x.contiguous(format), gradient.contiguous(format), weight.contiguous(format)};
  return {GradientOf(copies[0], wanted[0]), GradientOf(copies[2], wanted[1]),
          wanted[2] ? at::empty({gradient.size(1)}, gradient.options()) : at::Tensor()};
}

Three GroupNorm(const at::Tensor& x, const OptionalTensor& /*gain*/, const OptionalTensor& /*bias*/, int64_t batch,
                int64_t /*channels*/, int64_t /*pixels*/, int64_t groups, double /*epsilon*/) {
  return {at::empty(x.sizes(), x.options()), Floats({batch, groups}, x), Floats({batch, groups}, x)};
}

Three GroupNormBackward(const at::Tensor& /*gradient*/, const at::Tensor& x, const at::Tensor& /*means*/,
                        const at::Tensor& /*inverses*/, const OptionalTensor& gain, int64_t /*batch*/,
                        int64_t /*channels*/, int64_t /*pixels*/, int64_t /*groups*/, Wanted wanted) {
  return {GradientOf(x, wanted[0]), GradientOf(gain, wanted[1]), GradientOf(gain, wanted[2])};
}

Three LayerNorm(const at::Tensor& x, at::IntArrayRef shape, const OptionalTensor& /*gain*/,
                const OptionalTensor& /*bias*/, double /*epsilon*/) {
  const at::Tensor copy = x.contiguous();
  const int64_t rows = x.numel() / c10::multiply_integers(shape);
  return {at::empty_like(copy), Floats({rows}, x), Floats({rows}, x)};
}

Three LayerNormBackward(const at::Tensor& gradient, const at::Tensor& x, at::IntArrayRef /*shape*/,
                        const at::Tensor& /*means*/, const at::Tensor& /*inverses*/, const OptionalTensor& gain,
                        const OptionalTensor& bias, Wanted wanted) {
  const Tensors copies = {x.contiguous(), gradient.contiguous()};
  return {GradientOf(copies[0], wanted[0]), GradientOf(gain, wanted[1]), GradientOf(bias, wanted[2])};
}

at::Tensor Softmax(const at::Tensor& x, int64_t /*dim*/, bool to_float) {
  at::Tensor output = at::empty(x.sizes(), x.options().dtype(to_float ? at::kFloat : x.scalar_type()));
  const at::Tensor copy = x.contiguous();
  return output;
}

at::Tensor SoftmaxBackward(const at::Tensor& gradient, const at::Tensor& output, int64_t /*dim*/, at::ScalarType type) {
  at::Tensor result = at::empty(gradient.sizes(), gradient.options().dtype(type));
  const at::Tensor product = (gradient * output).contiguous();
  return result;
}

at::Tensor IndexSelect(const at::Tensor& x, int64_t dim, const at::Tensor& index) {
  std::vector<int64_t> shape = x.sizes().vec();
  shape[at::maybe_wrap_dim(dim, x.dim())] = index.numel();
  return at::empty(shape, x.options());
}

at::Tensor EmbeddingBackward(const at::Tensor& gradient, const at::Tensor& /*indices*/, int64_t rows,
                             int64_t /*padding_row*/, bool /*scale_by_frequency*/) {
  return at::empty({rows, gradient.size(-1)}, gradient.options());
}

at::Tensor ReflectionPad(const at::Tensor& x, at::IntArrayRef padding) {
  return at::constant_pad_nd(x.contiguous(), padding);
}

at::Tensor Flip(const at::Tensor& x, at::IntArrayRef /*dims*/) { return at::empty_like(x); }

// The fused kernels keep no attention weights, and lay their results out token by token.
// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct FusedAttention : torch::autograd::Function<FusedAttention> {
  static at::Tensor ByToken(const at::Tensor& like, int64_t head_dim) {
    return at::empty({like.size(0), like.size(2), like.size(1), head_dim}, like.options()).transpose(1, 2);
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
    at::Tensor out = ByToken(q, v.size(3));
    const at::Tensor log_sums = Floats(q.sizes().slice(0, 3), q);
    context->save_for_backward({q, k, v, out, log_sums});
    return out;
  }

  static Tensors backward(AutogradContext* context, const Tensors& /*gradients*/) {
    const Tensors saved = context->get_saved_variables();
    Tensors gradients;
    for (const int i : {0, 1, 2}) gradients.push_back(ByToken(saved[i], saved[i].size(3)));
    const at::Tensor workspace = Floats(saved[0].sizes(), saved[0]);  // It sums the queries' gradients in fp32.
    return gradients;
  }
};
// NOLINTEND(readability-identifier-naming)

at::Tensor Attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const OptionalTensor& /*mask*/,
                     double /*dropout*/, bool /*causal*/, std::optional<double> /*scale*/, bool /*grouped*/) {
  return FusedAttention::apply(q, k, v);
}

}  // namespace

void AddCudaOperators(torch::Library& backend, torch::Library& autograd) {
  backend.impl("convolution", Convolution)
      .impl("convolution_backward", ConvolutionBackward)
      .impl("native_group_norm", GroupNorm)
      .impl("native_group_norm_backward", GroupNormBackward)
      .impl("native_layer_norm", LayerNorm)
      .impl("native_layer_norm_backward", LayerNormBackward)
      .impl("_softmax", Softmax)
      .impl("_softmax_backward_data", SoftmaxBackward)
      .impl("index_select", IndexSelect)
      .impl("embedding_dense_backward", EmbeddingBackward)
      .impl("reflection_pad2d", ReflectionPad)
      .impl("flip", Flip);
  autograd.impl("scaled_dot_product_attention", Attention);
}

}  // namespace dalle2
