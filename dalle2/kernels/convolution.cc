#include "dalle2/kernels/convolution.h"

#include "ATen/record_function.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/matmul.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

constexpr int64_t kPlaces = 36;

// All maps here are contiguous [samples, height, width, channels].
simd::Map MapOf(const at::Tensor& x) { return {x.data_ptr<float>(), x.size(1), x.size(2), x.size(3)}; }

int64_t Tiles(const at::Tensor& x) { return x.size(0) * ((x.size(1) + 3) / 4) * ((x.size(2) + 3) / 4); }

// An odd number of cache lines, so that the planes fall into different sets.
int64_t PlaneStride(int64_t floats) { return (floats / 16 | 1) * 16; }

// `backward` convolves from the filters' outputs to their inputs.
simd::Filters FiltersOf(const at::Tensor& weight, bool backward) {
  auto* data = weight.data_ptr<float>();
  if (backward) return {data, weight.size(0), weight.size(1), weight.stride(0), 9, true};
  return {data, weight.size(1), weight.size(0), 9, weight.stride(0), false};
}

at::Tensor RunWinograd(const at::Tensor& x, const simd::Filters& filters, const float* bias) {
  const simd::Routines& routines = CurrentRoutines();
  const int64_t rows = (filters.out + routines.products.panel - 1) / routines.products.panel * filters.in;
  const at::Tensor room = at::empty({kPlaces, PlaneStride(rows * routines.products.panel)});
  const simd::Planes packed = {room.data_ptr<float>(), room.size(1)};
  InShares(rows, 32,
           [&](int64_t first, int64_t end) { routines.winograd.transform_filters(filters, first, end, packed); });

  at::Tensor y = at::empty({x.size(0), x.size(1), x.size(2), filters.out});
  const simd::Map from = MapOf(x);
  const simd::Map to = MapOf(y);
  // Enough tiles at a time to pay for reading the filters, which for few channels leaves them in the second cache.
  const int64_t block = filters.in * filters.out <= int64_t{128} * 128 ? 18 : 48;
  InShares(Tiles(x), 6, [&](int64_t begin, int64_t end) {
    const simd::Planes in = {Scratch(kPlaces * (block * (filters.in + filters.out) + 32)),
                             PlaneStride(block * filters.in)};
    const simd::Planes out = {in.data + kPlaces * in.stride, PlaneStride(block * filters.out)};
    for (int64_t first = begin; first < end; first += block) {
      const int64_t count = std::min(block, end - first);
      routines.winograd.transform_inputs(from, first, first + count, in);
      for (int64_t place = 0; place < kPlaces; ++place) {
        routines.products.multiply_packed({count,
                                           filters.out,
                                           filters.in,
                                           {in.data + place * in.stride, filters.in, 1},
                                           {packed.data + place * packed.stride, 0, 0},
                                           out.data + place * out.stride,
                                           filters.out,
                                           false});
      }
      routines.winograd.restore_outputs(out, bias, first, first + count, to);
    }
  });
  return y;
}

at::Tensor WinogradFilterGradient(const at::Tensor& x, const at::Tensor& dy) {
  const simd::Routines& routines = CurrentRoutines();
  const simd::Map inputs = MapOf(x);
  const simd::Map gradients = MapOf(dy);
  const int64_t in = inputs.channels;
  const int64_t out = gradients.channels;
  const int64_t block = std::min<int64_t>(Tiles(x), 256);
  Tensors rooms;
  const auto planes = [&](int64_t floats) {
    return simd::Planes{rooms.emplace_back(at::empty({kPlaces, PlaneStride(floats)})).data_ptr<float>(),
                        PlaneStride(floats)};
  };
  const simd::Planes of_x = planes(block * in);
  const simd::Planes of_dy = planes(block * out);
  const simd::Planes sums = planes(out * in);
  for (int64_t start = 0; start < Tiles(x); start += block) {
    const int64_t count = std::min(block, Tiles(x) - start);
    InShares(count, 4, [&](int64_t first, int64_t end) {
      routines.winograd.transform_inputs(inputs, start + first, start + end, {of_x.data + first * in, of_x.stride});
      routines.winograd.transform_gradients(gradients, start + first, start + end,
                                            {of_dy.data + first * out, of_dy.stride});
    });
    InShares(kPlaces, 1, [&](int64_t first, int64_t end) {
      for (int64_t place = first; place < end; ++place) {
        routines.products.multiply({out,
                                    in,
                                    count,
                                    {of_dy.data + place * of_dy.stride, 1, out},
                                    {of_x.data + place * of_x.stride, in, 1},
                                    sums.data + place * sums.stride,
                                    in,
                                    start > 0},
                                   Scratch(simd::kProductScratch));
      }
    });
  }
  at::Tensor result = at::empty({out, in, 3, 3});
  const simd::Filters filters = FiltersOf(result, /*backward=*/false);
  InShares(out, 8, [&](int64_t first, int64_t end) { routines.winograd.restore_filters(sums, first, end, filters); });
  return result;
}

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct Winograd : torch::autograd::Function<Winograd> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& bias) {
    RECORD_FUNCTION("dalle2::Winograd", std::vector<c10::IValue>());
    // Only the gradient of the filters needs the input.
    context->save_for_backward({weight.requires_grad() ? x : at::Tensor(), weight});
    return RunWinograd(x, FiltersOf(weight, /*backward=*/false), bias.data_ptr<float>());
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    RECORD_FUNCTION("dalle2::WinogradBackward", std::vector<c10::IValue>());
    const Tensors saved = context->get_saved_variables();
    const at::Tensor dy = gradients[0].contiguous();
    return {
        context->needs_input_grad(0) ? RunWinograd(dy, FiltersOf(saved[1], /*backward=*/true), nullptr) : at::Tensor(),
        context->needs_input_grad(1) ? WinogradFilterGradient(saved[0], dy) : at::Tensor(),
        context->needs_input_grad(2) ? dy.flatten(0, 2).sum(0) : at::Tensor()};
  }
};

// In a padded map, the pixels under one row of a filter are contiguous. So the rows of that product's left side
// overlap, and need no copy. It also computes the margin, which is thrown away.
struct ByRows : torch::autograd::Function<ByRows> {
  static at::Tensor Under(const at::Tensor& padded, int64_t kernel, int64_t row) {
    const int64_t places = (padded.size(1) - kernel + 1) * padded.size(2) - kernel + 1;
    return padded.as_strided({padded.size(0), places, kernel * padded.size(3)}, {padded.stride(0), padded.size(3), 1},
                             row * padded.stride(1));
  }

  // `weight` is [kernel, kernel * in, out].
  static at::Tensor forward(AutogradContext* context, const at::Tensor& padded, const at::Tensor& weight) {
    RECORD_FUNCTION("dalle2::ByRows", std::vector<c10::IValue>());
    const int64_t kernel = weight.size(0);
    context->save_for_backward({padded, weight});
    at::Tensor y = at::zeros({padded.size(0), padded.size(1) - kernel + 1, padded.size(2), weight.size(2)});
    for (int64_t row = 0; row < kernel; ++row)
      MultiplyInto(y.flatten(1, 2), Under(padded, kernel, row), weight[row].expand({y.size(0), -1, -1}), /*adds=*/true);
    return y;
  }

  static at::Tensor WeightGradient(const at::Tensor& padded, const at::Tensor& gradient, int64_t kernel) {
    const at::Tensor dy = gradient.contiguous().flatten(1, 2);
    const at::Tensor each = at::empty({kernel, dy.size(0), dy.size(2), kernel * padded.size(3)});
    for (int64_t row = 0; row < kernel; ++row) {
      const at::Tensor under = Under(padded, kernel, row);
      MultiplyInto(each[row], dy.narrow(1, 0, under.size(1)).mT(), under, /*adds=*/false);
    }
    return each.sum(1).mT();
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    RECORD_FUNCTION("dalle2::ByRowsBackward", std::vector<c10::IValue>());
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& padded = saved[0];
    const int64_t kernel = padded.size(1) - gradients[0].size(1) + 1;
    const at::Tensor of_weight =
        context->needs_input_grad(1) ? WeightGradient(padded, gradients[0], kernel) : at::Tensor();
    if (!context->needs_input_grad(0)) return {at::Tensor(), of_weight};
    const at::Tensor of_padded =
        at::conv_transpose2d(gradients[0].narrow(2, 0, padded.size(2) - kernel + 1).permute({0, 3, 1, 2}),
                             saved[1].unflatten(1, {kernel, -1}).permute({3, 2, 0, 1}));
    return {of_padded.permute({0, 2, 3, 1}), of_weight};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor Convolve(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, int64_t stride,
                    int64_t padding, int64_t groups) {
  const int64_t out = weight.size(0);
  const int64_t in = weight.size(1);
  const int64_t kernel = weight.size(2);
  // The choice must not depend on what needs a gradient, or a recomputed block would give other bits.
  if (RoutinesFor(x) != nullptr && RoutinesFor(weight) != nullptr && stride == 1 && groups == 1 &&
      kernel == 2 * padding + 1 && weight.size(3) == kernel && x.size(1) == in) {
    const at::Tensor pixels = x.permute({0, 2, 3, 1});
    if (kernel == 1) return at::linear(pixels.contiguous(), weight.flatten(1), bias).permute({0, 3, 1, 2});
    // With few tiles, transforming the filters costs more than it saves.
    if (kernel == 3 && in % 16 == 0 && out % 16 == 0 && Tiles(pixels) >= 16 && std::min(x.size(2), x.size(3)) >= 4)
      return Winograd::apply(pixels.contiguous(), weight.contiguous(),
                             bias.defined() ? bias.contiguous() : at::zeros({out}))
          .permute({0, 3, 1, 2});
    if (in < 16 && out >= 8 && kernel > 3 && x.size(3) >= 2 * kernel) {
      const at::Tensor padded = at::constant_pad_nd(pixels, {0, 0, padding, padding, padding, padding}).contiguous();
      const at::Tensor y = ByRows::apply(padded, weight.permute({2, 3, 1, 0}).flatten(1, 2)).narrow(2, 0, x.size(3));
      return (bias.defined() ? y + bias : y.contiguous()).permute({0, 3, 1, 2});
    }
  }
  // A GPU's tensor cores take channels-last maps, and cuDNN would convert any other layout there and back.
  const at::Tensor input =
      x.is_cpu() ? x : x.to(x.options(), /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::ChannelsLast);
  return at::conv2d(input, weight, bias, stride, padding, 1, groups);
}

}  // namespace dalle2
