// The transforms, on a vector of channels at a time. They interpolate at 0, 1, -1, 2, -1/2 and infinity, which rounds
// less than the usual 2 and -2 (Barabasz et al., 2020).

#include "dalle2/kernels/simd/vector.h"

namespace dalle2::simd::DALLE2_ISA {
namespace {

// An output tile is A^T [(G g G^T) * (B^T d B)] A.
constexpr float kBt[6][6] = {{1, 1.5, -2, -1.5, 1, 0}, {0, -1, -2.5, -0.5, 1, 0}, {0, 1, 0.5, -2.5, 1, 0},
                             {0, -0.5, -1, 0.5, 1, 0}, {0, 2, -1, -2, 1, 0},      {0, 1, 1.5, -2, -1.5, 1}};
constexpr float kG[6][3] = {{1, 0, 0},
                            {-1.0 / 3, -1.0 / 3, -1.0 / 3},
                            {1.0 / 3, -1.0 / 3, 1.0 / 3},
                            {1.0 / 15, 2.0 / 15, 4.0 / 15},
                            {-16.0 / 15, 8.0 / 15, -4.0 / 15},
                            {0, 0, 1}};
constexpr float kA[6][4] = {{1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -0.5, 0.25, -0.125},
                            {0, 0, 0, 1}};

// M x M^T, for M as given or transposed. `load` and `store` take a row and a column. The loops unroll, so zeros cost
// nothing.
template <const auto& M, bool Transposed, typename Loader, typename Storer>
[[gnu::always_inline]] inline void Sandwich(const Loader& load, const Storer& store) {
  constexpr int kOther = sizeof(M[0]) / sizeof(float);
  constexpr int kIn = Transposed ? 6 : kOther;
  constexpr int kOut = Transposed ? kOther : 6;
  const auto times = [](int row, const Vector* x) __attribute__((always_inline)) {
    Vector sum = -0.0F;
#pragma unroll
    for (int i = 0; i < kIn; ++i) {
      if (const float factor = Transposed ? M[i][row] : M[row][i]; factor != 0) sum += factor * x[i];
    }
    return sum;
  };
  Vector half[kOut][kIn];
#pragma unroll
  for (int column = 0; column < kIn; ++column) {
    Vector x[kIn];
#pragma unroll
    for (int row = 0; row < kIn; ++row) x[row] = load(row, column);
#pragma unroll
    for (int row = 0; row < kOut; ++row) half[row][column] = times(row, x);
  }
#pragma unroll
  for (int row = 0; row < kOut; ++row) {
#pragma unroll
    for (int column = 0; column < kOut; ++column) store(row, column, times(column, half[row]));
  }
}

class Window {
 public:
  // It starts `margin` pixels above the tile, and to its left.
  Window(const Map& map, int64_t tile, int margin) : map_(map) {
    const int64_t across = (map.width + 3) / 4;
    const int64_t down = (map.height + 3) / 4;
    top_ = tile / across % down * 4 - margin;
    left_ = tile % across * 4 - margin;
    start_ = ((tile / across / down * map.height + top_) * map.width + left_) * map.channels;
  }

  bool Has(int row, int column) const {
    return top_ + row >= 0 && top_ + row < map_.height && left_ + column >= 0 && left_ + column < map_.width;
  }
  float* At(int row, int column) const { return map_.data + (start_ + (row * map_.width + column) * map_.channels); }

 private:
  Map map_;
  int64_t top_;
  int64_t left_;
  int64_t start_;
};

template <const auto& M, int Margin>
void TransformTiles(const Map& map, int64_t first, int64_t end, Planes planes) {
  for (int64_t tile = first; tile < end; ++tile) {
    const Window window(map, tile, Margin);
    for (int64_t c = 0; c < map.channels; c += kLanes) {
      float* to = planes.data + (tile - first) * map.channels + c;
      Sandwich<M, false>(
          [&](int row, int column) { return window.Has(row, column) ? Load(window.At(row, column) + c) : Vector(0); },
          [&](int row, int column, Vector x) { Store(to + (6 * row + column) * planes.stride, x); });
    }
  }
}

void RestoreOutputs(Planes planes, const float* bias, int64_t first, int64_t end, const Map& map) {
  for (int64_t tile = first; tile < end; ++tile) {
    const Window window(map, tile, 0);
    for (int64_t c = 0; c < map.channels; c += kLanes) {
      const float* from = planes.data + (tile - first) * map.channels + c;
      const Vector offset = bias == nullptr ? Vector(0) : Load(bias + c);
      Sandwich<kA, true>([&](int row, int column) { return Load(from + (6 * row + column) * planes.stride); },
                         [&](int row, int column, Vector x) {
                           if (window.Has(row, column)) Store(window.At(row, column) + c, x + offset);
                         });
    }
  }
}

void TransformFilters(const Filters& filters, int64_t first, int64_t end, Planes planes) {
  // Eight rows at a time, so that each filter's cache lines are used whole whichever way the filters lie.
  constexpr int64_t kAtOnce = 8;
  alignas(64) float taps[kAtOnce][9][kPanel];
  for (int64_t row = first, rows = 0; row < end; row += rows) {
    const int64_t out = row / filters.in * kPanel;
    const int64_t columns = Min(kPanel, filters.out - out);
    rows = Min(Min(kAtOnce, end - row), filters.in - row % filters.in);
    for (int64_t n = 0; n < columns; ++n) {
      for (int64_t i = 0; i < rows; ++i) {
        const float* from = filters.data + (row % filters.in + i) * filters.in_stride + (out + n) * filters.out_stride;
        for (int tap = 0; tap < 9; ++tap) taps[i][tap][n] = from[tap];
      }
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t n = 0; n < columns; n += kLanes) {
        Sandwich<kG, false>(
            [&](int y, int x) { return Load(&taps[i][filters.flipped ? 8 - 3 * y - x : 3 * y + x][n]); },
            [&](int y, int x, Vector value) {
              Store(planes.data + (6 * y + x) * planes.stride + (row + i) * kPanel + n, value);
            });
      }
    }
  }
}

void RestoreFilters(Planes planes, int64_t first, int64_t end, const Filters& filters) {
  for (int64_t out = first; out < end; ++out) {
    for (int64_t in = 0; in < filters.in; in += kLanes) {
      alignas(64) float taps[9][kLanes];
      Sandwich<kG, true>(
          [&](int y, int x) { return Load(planes.data + (6 * y + x) * planes.stride + out * filters.in + in); },
          [&](int y, int x, Vector value) { Store(taps[3 * y + x], value); });
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int tap = 0; tap < 9; ++tap)
          filters.data[out * filters.out_stride + (in + lane) * filters.in_stride + tap] = taps[tap][lane];
      }
    }
  }
}

}  // namespace

Winograd MakeWinograd() {
  return {TransformFilters, TransformTiles<kBt, 1>, RestoreOutputs, TransformTiles<kA, 0>, RestoreFilters};
}

}  // namespace dalle2::simd::DALLE2_ISA
