#include "dalle2/kernels/gpu/softmax.h"

#include "dalle2/kernels/gpu/call.h"

namespace dalle2::gpu {
namespace {

struct SoftmaxSettings {
  double scale;
  DropoutMask dropout;
};

struct SoftmaxTiles {
  SoftmaxTiles(const at::Tensor& x, const at::Tensor& bias, const SoftmaxSettings& settings, Call& call) {
    const int64_t width = x.size(-1);
    const int64_t rows = x.numel() / width;
    const RowBlock block(width);
    at::DimVector used(x.sizes());
    if (bias.defined()) used.back() = bias.size(-1);
    operands = {.x = call.Strided(x),
                .bias = bias.defined() ? call.Strided(bias.expand(used)) : Rows(),
                .scale = static_cast<float>(settings.scale),
                .rows = rows,
                .width = static_cast<int>(width),
                .used = static_cast<int>(used.back()),
                .lanes = block.lanes,
                .mask = settings.dropout,
                .sample_rows = rows / x.size(0)};
    grid = {Call::CeilDivide(rows, block.rows), block.threads, block.threads / kWarp};
  }

  SoftmaxOperands operands = {};
  Grid grid = {};
};

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct SoftmaxFunction : torch::autograd::Function<SoftmaxFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const OptionalTensor& optional_bias,
                            const SoftmaxSettings& settings) {
    at::Tensor bias = optional_bias.value_or(at::Tensor());
    // Copied here, and not after it has been expanded to the batch.
    if (bias.defined() && !HasRowMap(bias)) bias = bias.contiguous();
    context->save_for_backward({x, bias});
    SaveSettings(context, settings);
    at::Tensor y = at::empty(x.sizes(), x.options().dtype(ProductType(x)));
    Call call(x.device());
    const SoftmaxTiles tiles(x, bias, settings, call);
    call.Launch(SoftmaxForward{tiles.operands, call.Dense(y)}, tiles.grid);
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& bias = saved[1];
    const auto settings = SavedSettings<SoftmaxSettings>(context);
    const at::Tensor dx = at::empty(x.sizes(), x.options());
    Call call(x.device());
    const SoftmaxTiles tiles(x, bias, settings, call);
    call.Launch(SoftmaxBackward{tiles.operands, call.Strided(gradients[0]), call.Dense(dx)}, tiles.grid);
    if (!bias.defined()) return {dx, {}, {}};
    const at::Tensor sums = SumOverRows(dx.flatten(1), at::kFloat).view(x.sizes().slice(1));
    return {dx, sums.narrow(-1, 0, bias.size(-1)) / settings.scale, {}};
  }
};

struct CrossEntropyFunction : torch::autograd::Function<CrossEntropyFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits, const at::Tensor& labels) {
    at::Tensor losses = at::empty(labels.sizes(), logits.options().dtype(at::kFloat));
    const at::Tensor log_sums = at::empty_like(losses);
    context->save_for_backward({logits, labels, log_sums});
    const int64_t classes = logits.size(-1);
    const int threads =
        std::min<int64_t>(Call::CeilDivide(classes, kWarp * kPack) * kWarp, CrossEntropyForward::kMaxThreads);
    Call call(logits.device());
    call.Launch(CrossEntropyForward{call.Contiguous(logits), labels.data_ptr<int64_t>(), call.Floats(losses),
                                    call.Floats(log_sums), classes},
                {labels.numel(), threads, threads / kWarp});
    return losses;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& logits = saved[0];
    const at::Tensor& labels = saved[1];
    const at::Tensor d_logits = at::empty(logits.sizes(), logits.options());
    Call call(logits.device());
    const CrossEntropyBackward kernel = {.logits = call.Contiguous(logits),
                                         .labels = labels.data_ptr<int64_t>(),
                                         .log_sums = call.Floats(saved[2]),
                                         .d_losses = call.Contiguous(gradients[0]),
                                         .d_logits = call.Dense(d_logits),
                                         .rows = labels.numel(),
                                         .classes = logits.size(-1)};
    call.LaunchOverPacks(kernel, kernel.rows, kernel.classes);
    return {d_logits, {}};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

bool FitsSoftmax(int64_t width) { return width <= kMaxRowWidth; }

at::Tensor Softmax(const at::Tensor& x, const SoftmaxOptions& options) {
  TORCH_CHECK(x.dim() >= 2 && (!options.bias.defined() || options.bias.size(-1) <= x.size(-1)));
  return SoftmaxFunction::apply(x, IfDefined(options.bias), SoftmaxSettings{options.scale, options.dropout});
}

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& labels) {
  TORCH_CHECK(logits.sizes().slice(0, logits.dim() - 1) == labels.sizes() && labels.device() == logits.device());
  return CrossEntropyFunction::apply(logits, labels.contiguous());
}

}  // namespace dalle2::gpu
