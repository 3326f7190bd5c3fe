// The inner loops of the CPU kernels, on raw fp32 memory and one thread. Each exists for AVX2 and for AVX-512.
#pragma once

#include <cstdint>

namespace dalle2::simd {

struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// c [m, n] = a [m, k] b [k, n], or c += that. The rows of c are contiguous.
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix a;
  Matrix b;
  float* c;
  int64_t c_stride;
  bool adds;
};

inline constexpr int64_t kProductScratch = int64_t{256} * (512 + 97);

struct Products {
  // Columns of a panel. A packed matrix is a run of panels, each with all of its rows.
  int64_t panel;
  void (*multiply)(const Product& product, float* scratch);
  // b.data is packed.
  void (*multiply_packed)(const Product& product);
};

// [samples, height, width, channels], cut into tiles of 4 by 4. Channels are a multiple of 16.
struct Map {
  float* data;
  int64_t height;
  int64_t width;
  int64_t channels;
};

// 36 matrices, one for each place of a transformed tile.
struct Planes {
  float* data;
  int64_t stride;
};

// 3 by 3 filters from `in` to `out` channels. With `flipped`, they are turned by half a circle.
struct Filters {
  float* data;
  int64_t in;
  int64_t out;
  int64_t in_stride;
  int64_t out_stride;
  bool flipped;
};

// Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016). Those that take tiles have a row for each of [first, end).
struct Winograd {
  // Packed [in, out]. [first, end) counts the rows of all panels.
  void (*transform_filters)(const Filters& filters, int64_t first, int64_t end, Planes planes);
  void (*transform_inputs)(const Map& map, int64_t first, int64_t end, Planes planes);
  void (*restore_outputs)(Planes planes, const float* bias, int64_t first, int64_t end, const Map& map);
  // The adjoints of restore_outputs and, from plain [out, in], of transform_filters.
  void (*transform_gradients)(const Map& map, int64_t first, int64_t end, Planes planes);
  void (*restore_filters)(Planes planes, int64_t first, int64_t end, const Filters& filters);
};

// Contiguous rows.
struct Rows {
  int64_t count;
  int64_t width;
};

// Each `const float*` after the rows' own has a value for each column.
struct Pointwise {
  // Writes each column's sum of x - pivot, and then of its square.
  void (*moments)(Rows rows, const float* x, const float* pivot, float* sums);
  // y = silu((x - mean) * gain + bias)
  void (*activate)(Rows rows, const float* x, float* y, const float* mean, const float* gain, const float* bias);
  // Writes dz, the gradient before that SiLU, and each column's sum of dz and then of dz (x - mean).
  void (*activate_back)(Rows rows, const float* x, const float* dy, float* dz, const float* mean, const float* gain,
                        const float* bias, float* sums);
  // dz = dz * gain + (x - mean) * slope + offset
  void (*combine)(Rows rows, const float* x, float* dz, const float* mean, const float* gain, const float* slope,
                  const float* offset);
  // A row of x is twice as wide, and y is its first half times the GELU or the SiLU of its second.
  void (*gate)(Rows rows, bool gelu, const float* x, float* y);
  void (*gate_back)(Rows rows, bool gelu, const float* x, const float* dy, float* dx);
  // Layer norm, which also writes each row's mean and its inverse deviation. `bias` may be null.
  void (*standardize)(Rows rows, const float* x, float* y, const float* gain, const float* bias, float epsilon,
                      float* means, float* inverses);
  // Rows of unit length.
  void (*normalize)(Rows rows, const float* x, float* y);
  void (*normalize_back)(Rows rows, const float* x, const float* dy, float* dx);
  void (*softmax)(Rows rows, float* x);
  // Turns the gradient of its `weights` into that of their logits.
  void (*softmax_back)(Rows rows, const float* weights, float* gradient);
  // Of `standardize`. It also writes each column's gradient of the gain, and then those of the bias.
  void (*standardize_back)(Rows rows, const float* x, const float* dy, float* dx, const float* gain, const float* means,
                           const float* inverses, float* sums);
  // Of y = x * gain. It adds to the gradient of the gain.
  void (*scale_back)(Rows rows, const float* x, const float* dy, float* dx, const float* gain, float* d_gain);
  // GELU's approximation by tanh, of x + bias. Its backward pass adds to the gradient of the bias.
  void (*tanh_gelu)(Rows rows, const float* x, float* y, const float* bias);
  void (*tanh_gelu_back)(Rows rows, const float* x, const float* dy, float* dx, const float* bias, float* d_bias);
};

struct Routines {
  Products products;
  Winograd winograd;
  Pointwise pointwise;
};

enum class Isa { kNone, kAvx2, kAvx512 };

// The widest that this processor has.
Isa BestIsa();
// It must be one that the processor has.
const Routines& RoutinesOf(Isa isa);

namespace avx2 {
Products MakeProducts();
Winograd MakeWinograd();
Pointwise MakePointwise();
}  // namespace avx2

namespace avx512 {
Products MakeProducts();
Winograd MakeWinograd();
Pointwise MakePointwise();
}  // namespace avx512

}  // namespace dalle2::simd
