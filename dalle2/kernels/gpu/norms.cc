#include "dalle2/kernels/gpu/norms.h"

#include "dalle2/kernels/gpu/call.h"

namespace dalle2::gpu {
namespace {

constexpr at::MemoryFormat kChannelsLast = at::MemoryFormat::ChannelsLast;

struct Settings {
  double epsilon;
  double factor;
  bool silu;
  at::ScalarType type;  // Of the result.
  int64_t groups = 0;
  bool unit_length = false;
  bool has_residual = false;
  bool gated = false;
  DropoutMask dropout;
};

Settings SettingsOf(double epsilon, at::ScalarType type, const AfterNorm& after) {
  const bool has_residual = after.residual.defined();
  return {.epsilon = epsilon,
          .factor = after.factor,
          .silu = after.silu,
          .type = has_residual ? at::promote_types(type, after.residual.scalar_type()) : type,
          .has_residual = has_residual};
}

// What both passes read.
struct Saved {
  static Saved From(AutogradContext* context) {
    const Tensors all = context->get_saved_variables();
    return {all[0], all[1], all[2], all[3], all[4], all[5], SavedSettings<Settings>(context)};
  }

  void SaveTo(AutogradContext* context) const {
    context->save_for_backward({x, gain, bias, scale_shift, input_bias, statistics});
    SaveSettings(context, settings);
  }

  Affine AffineFor(Call& call, int64_t channels) const {
    return {call.Contiguous(gain),
            call.Contiguous(bias),
            call.Contiguous(scale_shift),
            static_cast<int>(channels),
            static_cast<float>(settings.factor),
            settings.silu};
  }

  at::Tensor Floats(at::IntArrayRef shape) const { return at::empty(shape, x.options().dtype(at::kFloat)); }

  at::Tensor x;
  at::Tensor gain;
  at::Tensor bias;
  at::Tensor scale_shift;
  at::Tensor input_bias;
  at::Tensor statistics;
  Settings settings;
};

// Row `row` of `gradients`, for a parameter that may be undefined.
at::Tensor GradientOf(const at::Tensor& parameter, const at::Tensor& gradients, int64_t row) {
  return parameter.defined() ? gradients.narrow(0, row * parameter.numel(), parameter.numel()).view(parameter.sizes())
                             : at::Tensor();
}

// The tiles of a group norm. They do not depend on the batch, so neither do a sample's results.
class GroupNormTiles {
 public:
  explicit GroupNormTiles(const Saved& saved) : saved_(saved), pixels_(saved.x.size(2) * saved.x.size(3)) {
    constexpr int64_t kTileElements = 32 << 10;
    constexpr int64_t kMaxRuns = 128;
    const int64_t width = saved.x.size(1) / saved.settings.groups;
    const int64_t wanted_runs = std::min(Call::CeilDivide(pixels_ * width, kTileElements), kMaxRuns);
    run_pixels_ = Call::CeilDivide(pixels_, wanted_runs);
    runs_ = Call::CeilDivide(pixels_, run_pixels_);
    const int64_t packs = Call::CeilDivide(width, kPack) * run_pixels_;
    threads_ = std::min<int64_t>(Call::CeilDivide(packs, kWarp) * kWarp, GroupNormForward::kMaxThreads);
  }

  // Calls `launch` for each phase, or once for both. A run has `sums` numbers for each sample.
  void ForPhases(int64_t sums, const std::function<void(Call&, const GroupNormOperands&, const Grid&)>& launch) const {
    const at::Tensor& x = saved_.x;
    const at::Tensor run_sums = runs_ == 1 ? at::Tensor() : saved_.Floats({x.size(0), runs_, sums});
    const int phases = runs_ == 1 ? 1 : 2;
    for (int phase = 0; phase < phases; ++phase) {
      Call call(x.device());
      const GroupNormOperands operands = {.x = call.Dense(x),
                                          .input_bias = call.Contiguous(saved_.input_bias),
                                          .affine = saved_.AffineFor(call, x.size(1)),
                                          .pixels = pixels_,
                                          .run_pixels = run_pixels_,
                                          .runs = static_cast<int>(runs_),
                                          .groups = static_cast<int>(saved_.settings.groups),
                                          .statistics = call.Floats(saved_.statistics),
                                          .run_sums = call.Dense(run_sums),
                                          .sums = phase == 0,
                                          .applies = phase + 1 == phases};
      launch(call, operands, {x.size(0) * runs_ * saved_.settings.groups, threads_, threads_ * kPack});
    }
  }

 private:
  const Saved& saved_;
  int64_t pixels_;
  int64_t run_pixels_;
  int64_t runs_;
  int threads_;
};

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct GroupNormFunction : torch::autograd::Function<GroupNormFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const OptionalTensor& gain,
                            const OptionalTensor& bias, const OptionalTensor& scale_shift,
                            const OptionalTensor& input_bias, const OptionalTensor& residual,
                            const Settings& settings) {
    const at::Tensor none;
    Saved saved = {x.contiguous(kChannelsLast),
                   gain.value_or(none),
                   bias.value_or(none),
                   scale_shift.value_or(none),
                   input_bias.value_or(none),
                   none,
                   settings};
    saved.statistics = saved.Floats({x.size(0), settings.groups, 2});
    saved.SaveTo(context);
    const at::Tensor added = residual ? residual->contiguous(kChannelsLast) : none;
    at::Tensor y = at::empty(x.sizes(), x.options().dtype(settings.type), kChannelsLast);
    GroupNormTiles(saved).ForPhases(
        2 * settings.groups, [&](Call& call, const GroupNormOperands& in, const Grid& grid) {
          GroupNormForward kernel = {.in = in, .epsilon = static_cast<float>(settings.epsilon)};
          if (in.applies) {
            kernel.residual = call.Dense(added);
            kernel.y = call.Dense(y);
          }
          call.Launch(kernel, grid);
        });
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Saved saved = Saved::From(context);
    const int64_t channels = saved.x.size(1);
    const at::Tensor dy = gradients[0].contiguous(kChannelsLast);
    const at::Tensor dx = at::empty(dy.sizes(), saved.x.options(), kChannelsLast);
    const at::Tensor d_scale_shift =
        saved.scale_shift.defined() ? at::empty(saved.scale_shift.sizes(), saved.scale_shift.options()) : at::Tensor();
    const at::Tensor by_sample = saved.Floats({dy.size(0), 3 * channels});
    GroupNormTiles(saved).ForPhases(3 * channels, [&](Call& call, const GroupNormOperands& in, const Grid& grid) {
      GroupNormBackward kernel = {.in = in, .dy = call.Dense(dy)};
      if (in.applies) {
        kernel.dx = call.Dense(dx);
        kernel.d_scale_shift = call.Dense(d_scale_shift);
        kernel.d_parameters = call.Dense(by_sample);
      }
      call.Launch(kernel, grid);
    });
    const at::Tensor sums = SumOverRows(by_sample, at::kFloat);
    return {dx,
            GradientOf(saved.gain, sums, 0),
            GradientOf(saved.bias, sums, 1),
            d_scale_shift,
            GradientOf(saved.input_bias, sums, 2),
            saved.settings.has_residual ? dy : at::Tensor(),
            {}};
  }
};

// The blocks of a row norm. A block has enough rows that its part of the parameters' gradients is small beside them.
struct RowNormTiles {
  RowNormTiles(const Saved& saved, Call& call) {
    constexpr int64_t kLeastRows = 16;
    constexpr int64_t kMostBlocks = 2048;
    const int64_t width = saved.x.size(-1) / (saved.settings.gated ? 2 : 1);
    const int64_t rows = saved.x.numel() / saved.x.size(-1);
    const int64_t samples = saved.scale_shift.defined() ? saved.x.size(0) : 1;
    const RowBlock block(width);
    const int64_t wanted = std::max(kLeastRows, Call::CeilDivide(rows, kMostBlocks));
    const int64_t run_rows = Call::CeilDivide(wanted, block.rows) * block.rows;
    operands = {.x = call.Strided(saved.x),
                .affine = saved.AffineFor(call, width),
                .unit_length = saved.settings.unit_length,
                .epsilon = static_cast<float>(saved.settings.epsilon),
                .lanes = block.lanes,
                .sample_rows = rows / samples,
                .run_rows = run_rows,
                .runs = Call::CeilDivide(rows / samples, run_rows),
                .statistics = call.Floats(saved.statistics),
                .gated = saved.settings.gated,
                .mask = saved.settings.dropout,
                .mask_rows = rows / saved.x.size(0)};
    grid = {samples * operands.runs, block.threads, block.threads * kPack};
  }

  RowNormOperands operands = {};
  Grid grid = {};
};

struct RowNormFunction : torch::autograd::Function<RowNormFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const OptionalTensor& gain,
                            const OptionalTensor& bias, const OptionalTensor& scale_shift,
                            const OptionalTensor& residual, const Settings& settings) {
    const at::Tensor none;
    Saved saved = {HasRowMap(x) ? x : x.contiguous(),
                   gain.value_or(none),
                   bias.value_or(none),
                   scale_shift.value_or(none),
                   none,
                   none,
                   settings};
    saved.statistics = saved.Floats({x.numel() / x.size(-1), 2});
    saved.SaveTo(context);
    at::DimVector shape(x.sizes());
    if (settings.gated) shape.back() /= 2;
    at::Tensor y = at::empty(shape, x.options().dtype(settings.type));
    Call call(x.device());
    const RowNormTiles tiles(saved, call);
    call.Launch(RowNormForward{tiles.operands, call.Strided(residual.value_or(none)), call.Dense(y)}, tiles.grid);
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Saved saved = Saved::From(context);
    const at::Tensor& dy = gradients[0];
    const int64_t width = dy.size(-1);
    const at::Tensor dx = at::empty(saved.x.sizes(), saved.x.options());
    Call call(dy.device());
    const RowNormTiles tiles(saved, call);
    at::Tensor d_gain_bias;
    at::Tensor d_scale_shift;
    if (saved.gain.defined() || saved.bias.defined()) d_gain_bias = saved.Floats({tiles.grid.blocks, 2 * width});
    if (saved.scale_shift.defined()) d_scale_shift = saved.Floats({dy.size(0), tiles.operands.runs, 2 * width});
    call.Launch(RowNormBackward{tiles.operands, call.Strided(dy), call.Dense(dx), call.Dense(d_gain_bias),
                                call.Dense(d_scale_shift)},
                tiles.grid);
    if (d_gain_bias.defined()) d_gain_bias = SumOverRows(d_gain_bias, at::kFloat);
    if (d_scale_shift.defined()) d_scale_shift = SumOverRows(d_scale_shift, saved.scale_shift.scalar_type());
    return {dx,
            GradientOf(saved.gain, d_gain_bias, 0),
            GradientOf(saved.bias, d_gain_bias, 1),
            d_scale_shift,
            saved.settings.has_residual ? dy : at::Tensor(),
            {}};
  }
};
// NOLINTEND(readability-identifier-naming)

// A kernel trusts its operands' sizes.
void CheckSizes(const at::Tensor& x, int64_t channels, const AfterNorm& after) {
  TORCH_CHECK(!after.gain.defined() || after.gain.numel() == channels);
  TORCH_CHECK(!after.bias.defined() || after.bias.numel() == channels);
  TORCH_CHECK(!after.scale_shift.defined() || after.scale_shift.sizes().equals({x.size(0), 2 * channels}));
  TORCH_CHECK(!after.residual.defined() || after.residual.sizes() == x.sizes());
}

at::Tensor RowNorm(const at::Tensor& x, const AfterNorm& after, const Settings& settings) {
  CheckSizes(x, x.size(-1) / (settings.gated ? 2 : 1), after);
  return RowNormFunction::apply(x, IfDefined(after.gain), IfDefined(after.bias), IfDefined(after.scale_shift),
                                IfDefined(after.residual), settings);
}

}  // namespace

bool FitsGroupNorm(int64_t channels) { return channels <= GroupNormForward::kMaxThreads * kPack; }
bool FitsRowNorm(int64_t channels) { return channels <= kMaxRowWidth; }

at::Tensor GroupNorm(const at::Tensor& x, const at::Tensor& input_bias, int64_t groups, double epsilon,
                     const AfterNorm& after) {
  CheckSizes(x, x.size(1), after);
  TORCH_CHECK(x.size(1) % groups == 0 && (!input_bias.defined() || input_bias.numel() == x.size(1)));
  Settings settings = SettingsOf(epsilon, ProductType(x), after);
  settings.groups = groups;
  return GroupNormFunction::apply(x, IfDefined(after.gain), IfDefined(after.bias), IfDefined(after.scale_shift),
                                  IfDefined(input_bias), IfDefined(after.residual), settings);
}

at::Tensor LayerNorm(const at::Tensor& x, double epsilon, const AfterNorm& after) {
  return RowNorm(x, after, SettingsOf(epsilon, ProductType(x), after));
}

at::Tensor GatedLayerNorm(const at::Tensor& x, const at::Tensor& gain, double epsilon, const DropoutMask& dropout) {
  TORCH_CHECK(x.dim() >= 2 && x.size(-1) % 2 == 0);
  Settings settings = SettingsOf(epsilon, ProductType(x), {});
  settings.gated = true;
  settings.dropout = dropout;
  return RowNorm(x, {.gain = gain}, settings);
}

at::Tensor UnitNorm(const at::Tensor& x, at::ScalarType type, const AfterNorm& after) {
  Settings settings = SettingsOf(/*epsilon=*/1e-12, type, after);
  settings.unit_length = true;
  return RowNorm(x, after, settings);
}

}  // namespace dalle2::gpu
