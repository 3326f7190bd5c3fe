// SiLU and GELU, and the gated activations that are made of them.
#pragma once

#include "dalle2/kernels/gpu/device/pack.h"

namespace dalle2::gpu {

DALLE2_DEVICE float Sigmoid(float x) { return FastDivide(1, 1 + FastExp(-x)); }
DALLE2_DEVICE float Silu(float x) { return x * Sigmoid(x); }
DALLE2_DEVICE float SiluSlope(float x) {
  const float sigmoid = Sigmoid(x);
  return sigmoid * (1 + x * (1 - sigmoid));
}

DALLE2_DEVICE float NormalCdf(float x) {
  constexpr float kInverseSqrt2 = 0.70710678F;
  return 0.5F + 0.5F * erff(x * kInverseSqrt2);
}
DALLE2_DEVICE float Gelu(float x) { return x * NormalCdf(x); }
DALLE2_DEVICE float GeluSlope(float x) {
  constexpr float kInverseSqrt2Pi = 0.39894228F;
  return NormalCdf(x) + x * kInverseSqrt2Pi * FastExp(-0.5F * x * x);
}

// y = x[:, :width] * activation(x[:, width:])
struct GatedForward {
  static constexpr int kMaxThreads = 256;

  Array x;
  Array y;
  int64_t rows;
  int64_t width;
  bool gelu;
};

DALLE2_DEVICE void Run(const GatedForward& k, const Thread& thread) {
  const Place place = PlaceOf(thread, k.rows, k.width);
  const int64_t first = 2 * place.row * k.width + place.column;
  Pack y = Load(k.x, first, place.count);
  const Pack gate = Load(k.x, first + k.width, place.count);
  DALLE2_FOR_PACK(i) y[i] *= k.gelu ? Gelu(gate[i]) : Silu(gate[i]);
  Store(k.y, place.row * k.width + place.column, place.count, y);
}

struct GatedBackward {
  static constexpr int kMaxThreads = 256;

  Array x;
  Array dy;
  Array dx;
  int64_t rows;
  int64_t width;
  bool gelu;
};

DALLE2_DEVICE void Run(const GatedBackward& k, const Thread& thread) {
  const Place place = PlaceOf(thread, k.rows, k.width);
  const int64_t first = 2 * place.row * k.width + place.column;
  const Pack value = Load(k.x, first, place.count);
  const Pack gate = Load(k.x, first + k.width, place.count);
  const Pack dy = Load(k.dy, place.row * k.width + place.column, place.count);
  Pack d_value;
  Pack d_gate;
  DALLE2_FOR_PACK(i) {
    d_value[i] = dy[i] * (k.gelu ? Gelu(gate[i]) : Silu(gate[i]));
    d_gate[i] = dy[i] * value[i] * (k.gelu ? GeluSlope(gate[i]) : SiluSlope(gate[i]));
  }
  Store(k.dx, first, place.count, d_value);
  Store(k.dx, first + k.width, place.count, d_gate);
}

}  // namespace dalle2::gpu
