// What follows the normalization in every norm:
//
//   h = (normalized * factor * gain + bias) * (1 + scale) + shift
//   y = silu(h), or h
//
// The gain and the bias are [channels]. The scale and the shift are the halves of [samples, 2 * channels].
#pragma once

#include "dalle2/kernels/gpu/device/activations.h"

namespace dalle2::gpu {

// The arrays are optional.
struct Affine {
  Array gain;
  Array bias;
  Array scale_shift;
  int channels;
  float factor;
  bool silu;
};

// The same for one pack of channels of one sample: h = normalized * slope + offset.
class Line {
 public:
  DALLE2_DEVICE Line(const Affine& affine, int64_t sample, int channel, int count)
      : affine_(affine), scale_index_(2 * sample * affine.channels + channel), channel_(channel), count_(count) {
    const Pack gain = Gain();
    const Pack bias = Load(affine.bias, channel, count);
    const Pack scale = Load(affine.scale_shift, scale_index_, count);
    const Pack shift = Load(affine.scale_shift, scale_index_ + affine.channels, count);
    DALLE2_FOR_PACK(i) {
      slope_[i] = i < count ? gain[i] * (1 + scale[i]) : 0;
      offset_[i] = bias[i] * (1 + scale[i]) + shift[i];
    }
  }

  DALLE2_DEVICE float slope(int i) const { return slope_[i]; }

  DALLE2_DEVICE float Output(int i, float normalized) const {
    const float h = normalized * slope_[i] + offset_[i];
    return affine_.silu ? Silu(h) : h;
  }

  // The gradient of h, from that of y.
  DALLE2_DEVICE float GradientOfH(int i, float normalized, float dy) const {
    return affine_.silu ? dy * SiluSlope(normalized * slope_[i] + offset_[i]) : dy;
  }

  // The next two take the gradients of the slope and of the offset. They write two rows, from `index` on.

  DALLE2_DEVICE void StoreGainAndBiasGradients(const Array& to, int64_t index, Pack d_slope, Pack d_offset) const {
    const Pack scale = Load(affine_.scale_shift, scale_index_, count_);
    DALLE2_FOR_PACK(i) {
      d_slope[i] *= affine_.factor * (1 + scale[i]);
      d_offset[i] *= 1 + scale[i];
    }
    Store(to, index + channel_, count_, d_slope);
    Store(to, index + affine_.channels + channel_, count_, d_offset);
  }

  DALLE2_DEVICE void StoreScaleAndShiftGradients(const Array& to, int64_t index, Pack d_slope,
                                                 const Pack& d_offset) const {
    const Pack gain = Gain();
    const Pack bias = Load(affine_.bias, channel_, count_);
    DALLE2_FOR_PACK(i) d_slope[i] = d_slope[i] * gain[i] + d_offset[i] * bias[i];
    Store(to, index + channel_, count_, d_slope);
    Store(to, index + affine_.channels + channel_, count_, d_offset);
  }

 private:
  DALLE2_DEVICE Pack Gain() const {
    Pack gain = Load(affine_.gain, channel_, count_);
    DALLE2_FOR_PACK(i) gain[i] = affine_.factor * (affine_.gain.present() ? gain[i] : 1);
    return gain;
  }

  const Affine& affine_;
  int64_t scale_index_;
  int channel_;
  int count_;
  Pack slope_;
  Pack offset_;
};

}  // namespace dalle2::gpu
