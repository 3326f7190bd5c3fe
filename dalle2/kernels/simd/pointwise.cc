// Norms and activations.

#include "dalle2/kernels/simd/vector.h"

namespace dalle2::simd::DALLE2_ISA {
namespace {

// Within two units of the last place, from e^-87 to e^88. NaN stays NaN.
Vector Exp(Vector x) {
  x = x < -87.0F ? Vector(-87) : x;
  x = x > 88.0F ? Vector(88) : x;
  constexpr float kRounder = 0x1.8p23;
  const Vector shifted = x * 1.44269504F + kRounder;
  const Vector power = shifted - kRounder;
  const Vector r = x - power * 0.693359375F + power * 2.12194440e-4F;
  const Vector series =
      ((((((r * (1.0F / 5040) + 1.0F / 720) * r + 1.0F / 120) * r + 1.0F / 24) * r + 1.0F / 6) * r + 0.5F) * r + 1) *
          r +
      1;
  return series * __builtin_bit_cast(Vector, (__builtin_bit_cast(Integers, shifted) + 127) << 23);
}

struct Curve {
  Vector value;
  Vector slope;
};

Curve Silu(Vector x) {
  // Below that, the results would be denormal.
  const Vector sigmoid = x < -60.0F ? Vector(0) : 1 / (1 + Exp(-x));
  return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, which is within 1e-7.
Curve Gelu(Vector x) {
  const Vector t = 1 / (1 + 0.23164189F * __builtin_elementwise_abs(x));
  const Vector bell = x * x > 120.0F ? Vector(0) : Exp(-0.5F * x * x);
  const Vector tail =
      ((((0.5307027145F * t - 0.7265760135F) * t + 0.7107068705F) * t - 0.142248368F) * t + 0.127414796F) * t * bell;
  const Vector below = x < 0.0F ? tail : 1 - tail;
  return {x * below, below + x * bell * 0.39894228F};
}

// (1 + tanh(u)) / 2 is the sigmoid of 2 u.
Curve TanhGeluCurve(Vector x) {
  constexpr float kLinear = 1.5957691216F;
  constexpr float kCubic = kLinear * 0.044715F;
  const Vector z = x * (kLinear + kCubic * x * x);
  const Vector sigmoid = z < -60.0F ? Vector(0) : 1 / (1 + Exp(z > 60.0F ? Vector(-60) : -z));
  return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * (kLinear + 3 * kCubic * x * x)};
}

float Sum(Vector x) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma clang fp reassociate(on)
    sum += x[lane];
  }
  return sum;
}

// Calls `visit` with the place of each vector in the rows, its column, and the columns from there on.
template <typename Visitor>
void ForEach(Rows rows, const Visitor& visit) {
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t c = 0; c < rows.width; c += kLanes) visit(row * rows.width + c, c, rows.width - c);
  }
}

struct Pair {
  Vector first;
  Vector second;
};

// The same, where `visit` returns two terms. Writes the columns' sums of the first, and then those of the second.
template <typename Visitor>
void SumEach(Rows rows, float* sums, const Visitor& visit) {
  constexpr int64_t kAtOnce = 8;
  for (int64_t c = 0; c < 2 * rows.width; ++c) sums[c] = 0;
  for (int64_t start = 0; start < rows.count; start += kAtOnce) {
    for (int64_t c = 0; c < rows.width; c += kLanes) {
      const int64_t n = rows.width - c;
      Pair total = {0, 0};
      for (int64_t row = start; row < Min(start + kAtOnce, rows.count); ++row) {
        const Pair terms = visit(row * rows.width + c, c, n);
        total = {total.first + terms.first, total.second + terms.second};
      }
      Store(sums + c, Load(sums + c, n) + total.first, n);
      Store(sums + rows.width + c, Load(sums + rows.width + c, n) + total.second, n);
    }
  }
}

void Moments(Rows rows, const float* x, const float* pivot, float* sums) {
  SumEach(rows, sums, [=](int64_t i, int64_t c, int64_t n) {
    const Vector centred = Load(x + i, n) - Load(pivot + c, n);
    return Pair{centred, centred * centred};
  });
}

void Activate(Rows rows, const float* x, float* y, const float* mean, const float* gain, const float* bias) {
  ForEach(rows, [=](int64_t i, int64_t c, int64_t n) {
    Store(y + i, Silu((Load(x + i, n) - Load(mean + c, n)) * Load(gain + c, n) + Load(bias + c, n)).value, n);
  });
}

void ActivateBack(Rows rows, const float* x, const float* dy, float* dz, const float* mean, const float* gain,
                  const float* bias, float* sums) {
  SumEach(rows, sums, [=](int64_t i, int64_t c, int64_t n) {
    const Vector centred = Load(x + i, n) - Load(mean + c, n);
    const Vector gradient = Load(dy + i, n) * Silu(centred * Load(gain + c, n) + Load(bias + c, n)).slope;
    Store(dz + i, gradient, n);
    return Pair{gradient, gradient * centred};
  });
}

void Combine(Rows rows, const float* x, float* dz, const float* mean, const float* gain, const float* slope,
             const float* offset) {
  ForEach(rows, [=](int64_t i, int64_t c, int64_t n) {
    Store(dz + i,
          Load(dz + i, n) * Load(gain + c, n) + (Load(x + i, n) - Load(mean + c, n)) * Load(slope + c, n) +
              Load(offset + c, n),
          n);
  });
}

void Gate(Rows rows, bool gelu, const float* x, float* y) {
  ForEach(rows, [=](int64_t i, int64_t c, int64_t n) {
    const Vector gate = Load(x + 2 * i - c + rows.width, n);
    Store(y + i, Load(x + 2 * i - c, n) * (gelu ? Gelu(gate) : Silu(gate)).value, n);
  });
}

void GateBack(Rows rows, bool gelu, const float* x, const float* dy, float* dx) {
  ForEach(rows, [=](int64_t i, int64_t c, int64_t n) {
    const int64_t first = 2 * i - c;
    const Vector gate = Load(x + first + rows.width, n);
    const Curve curve = gelu ? Gelu(gate) : Silu(gate);
    Store(dx + first, Load(dy + i, n) * curve.value, n);
    Store(dx + first + rows.width, Load(dy + i, n) * Load(x + first, n) * curve.slope, n);
  });
}

float Dot(const float* a, const float* b, int64_t width) {
  Vector sum = 0;
  for (int64_t c = 0; c < width; c += kLanes) sum += Load(a + c, width - c) * Load(b + c, width - c);
  return Sum(sum);
}

void Standardize(Rows rows, const float* x, float* y, const float* gain, const float* bias, float epsilon, float* means,
                 float* inverses) {
  for (int64_t row = 0; row < rows.count; ++row, x += rows.width, y += rows.width) {
    const simd::Rows one = {1, rows.width};
    Vector sum = 0;
    ForEach(one, [&](int64_t c, int64_t, int64_t n) { sum += Load(x + c, n); });
    const float mean = means[row] = Sum(sum) / static_cast<float>(rows.width);
    ForEach(one, [=](int64_t c, int64_t, int64_t n) { Store(y + c, Load(x + c, n) - mean, n); });
    const float inverse = inverses[row] =
        1 / __builtin_sqrtf(Dot(y, y, rows.width) / static_cast<float>(rows.width) + epsilon);
    ForEach(one, [=](int64_t c, int64_t, int64_t n) {
      Store(y + c, Load(y + c, n) * inverse * Load(gain + c, n) + (bias == nullptr ? Vector(0) : Load(bias + c, n)), n);
    });
  }
}

constexpr float kLeastLength = 1e-12;

void Normalize(Rows rows, const float* x, float* y) {
  for (int64_t i = 0; i < rows.count * rows.width; i += rows.width) {
    const float length = __builtin_sqrtf(Dot(x + i, x + i, rows.width));
    const float scale = 1 / (length < kLeastLength ? kLeastLength : length);
    ForEach({1, rows.width}, [=](int64_t c, int64_t, int64_t n) { Store(y + i + c, Load(x + i + c, n) * scale, n); });
  }
}

void NormalizeBack(Rows rows, const float* x, const float* dy, float* dx) {
  for (int64_t i = 0; i < rows.count * rows.width; i += rows.width) {
    const float length = __builtin_sqrtf(Dot(x + i, x + i, rows.width));
    const float scale = 1 / (length < kLeastLength ? kLeastLength : length);
    const float along = length < kLeastLength ? 0 : Dot(x + i, dy + i, rows.width) * scale * scale;
    ForEach({1, rows.width}, [=](int64_t c, int64_t, int64_t n) {
      Store(dx + i + c, (Load(dy + i + c, n) - Load(x + i + c, n) * along) * scale, n);
    });
  }
}

void Softmax(Rows rows, float* x) {
  const int64_t whole = rows.width / kLanes * kLanes;
  for (int64_t row = 0; row < rows.count; ++row, x += rows.width) {
    // Lanes past the end get no weight.
    Vector tail = -__builtin_inff();
    for (int64_t c = whole; c < rows.width; ++c) tail[c - whole] = x[c];
    Vector highest = tail;
    for (int64_t c = 0; c < whole; c += kLanes) highest = Load(x + c) > highest ? Load(x + c) : highest;
    const auto weight = [top = __builtin_reduce_max(highest)](Vector logit) {
      return logit - top < -60.0F ? Vector(0) : Exp(logit - top);
    };
    tail = weight(tail);
    Vector sum = tail;
    for (int64_t c = 0; c < whole; c += kLanes) {
      const Vector weights = weight(Load(x + c));
      Store(x + c, weights);
      sum += weights;
    }
    const float scale = 1 / Sum(sum);
    for (int64_t c = 0; c < whole; c += kLanes) Store(x + c, Load(x + c) * scale);
    if (whole < rows.width) Store(x + whole, tail * scale, rows.width - whole);
  }
}

void SoftmaxBack(Rows rows, const float* weights, float* gradient) {
  for (int64_t row = 0; row < rows.count; ++row, weights += rows.width, gradient += rows.width) {
    Vector sum = 0;
    for (int64_t c = 0; c < rows.width; c += kLanes)
      sum += Load(weights + c, rows.width - c) * Load(gradient + c, rows.width - c);
    const float mean = Sum(sum);
    for (int64_t c = 0; c < rows.width; c += kLanes) {
      const int64_t left = rows.width - c;
      Store(gradient + c, Load(weights + c, left) * (Load(gradient + c, left) - mean), left);
    }
  }
}

// With n for the normalized input and g for its gradient, dx = inverse * (g - mean(g) - n * mean(g * n)).
void StandardizeBack(Rows rows, const float* x, const float* dy, float* dx, const float* gain, const float* means,
                     const float* inverses, float* sums) {
  const int64_t width = rows.width;
  for (int64_t c = 0; c < 2 * width; ++c) sums[c] = 0;
  for (int64_t row = 0; row < rows.count; ++row, x += width, dy += width, dx += width) {
    const float mean = means[row];
    const float inverse = inverses[row];
    Pair along = {0, 0};
    ForEach({1, width}, [&](int64_t c, int64_t, int64_t n) {
      const Vector of_bias = Load(dy + c, n);
      const Vector of_gain = of_bias * ((Load(x + c, n) - mean) * inverse);
      Store(sums + c, Load(sums + c, n) + of_gain, n);
      Store(sums + width + c, Load(sums + width + c, n) + of_bias, n);
      along = {along.first + of_bias * Load(gain + c, n), along.second + of_gain * Load(gain + c, n)};
    });
    const float offset = Sum(along.first) / static_cast<float>(width);
    const float slope = Sum(along.second) / static_cast<float>(width) * inverse;
    ForEach({1, width}, [=](int64_t c, int64_t, int64_t n) {
      Store(dx + c, (Load(dy + c, n) * Load(gain + c, n) - offset - (Load(x + c, n) - mean) * slope) * inverse, n);
    });
  }
}

void ScaleBack(Rows rows, const float* x, const float* dy, float* dx, const float* gain, float* d_gain) {
  ForEach(rows, [=](int64_t i, int64_t c, int64_t n) {
    Store(dx + i, Load(dy + i, n) * Load(gain + c, n), n);
    Store(d_gain + c, Load(d_gain + c, n) + Load(dy + i, n) * Load(x + i, n), n);
  });
}

void TanhGelu(Rows rows, const float* x, float* y, const float* bias) {
  ForEach(rows, [=](int64_t i, int64_t c, int64_t n) {
    Store(y + i, TanhGeluCurve(Load(x + i, n) + Load(bias + c, n)).value, n);
  });
}

void TanhGeluBack(Rows rows, const float* x, const float* dy, float* dx, const float* bias, float* d_bias) {
  ForEach(rows, [=](int64_t i, int64_t c, int64_t n) {
    const Vector gradient = Load(dy + i, n) * TanhGeluCurve(Load(x + i, n) + Load(bias + c, n)).slope;
    Store(dx + i, gradient, n);
    Store(d_bias + c, Load(d_bias + c, n) + gradient, n);
  });
}

}  // namespace

Pointwise MakePointwise() {
  return {Moments,       Activate, ActivateBack, Combine,         Gate,      GateBack, Standardize, Normalize,
          NormalizeBack, Softmax,  SoftmaxBack,  StandardizeBack, ScaleBack, TanhGelu, TanhGeluBack};
}

}  // namespace dalle2::simd::DALLE2_ISA
