// Matrix products in the manner of Goto and van de Geijn (2008): a strip of six rows stays in the first cache, and
// packed panels stream past it from the second.

#include "dalle2/kernels/simd/vector.h"

namespace dalle2::simd::DALLE2_ISA {
namespace {

constexpr int64_t kDepth = 256;
constexpr int64_t kColumns = 512;
constexpr int64_t kRows = 96;
constexpr int kStrip = 6;
constexpr int64_t kStripRoom = kStrip * kDepth + 16;

struct Tile {
  int64_t depth;
  int64_t columns;
  Matrix a;
  const float* panel;
  float* c;
  int64_t c_stride;
  bool adds;
};

template <int Height, int Vectors>
void MultiplyTile(const Tile& tile) {
  Vector sums[Height][Vectors] = {};
  const auto [a, row_stride, column_stride] = tile.a;
  for (int row = 0; row < Height; ++row) {
    for (int v = 0; v < Vectors; ++v) __builtin_prefetch(tile.c + row * tile.c_stride + v * kLanes, 1);
  }
#pragma unroll 2
  for (int64_t k = 0; k < tile.depth; ++k) {
    Vector b[Vectors];
#pragma unroll
    for (int v = 0; v < Vectors; ++v) b[v] = Load(tile.panel + k * kPanel + v * kLanes);
#pragma unroll
    for (int row = 0; row < Height; ++row) {
      const Vector factor = a[row * row_stride + k * column_stride];
#pragma unroll
      for (int v = 0; v < Vectors; ++v) sums[row][v] += factor * b[v];
    }
  }
#pragma unroll
  for (int row = 0; row < Height; ++row) {
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      float* c = tile.c + row * tile.c_stride + v * kLanes;
      const int64_t count = v + 1 < Vectors ? kLanes : tile.columns - v * kLanes;
      Store(c, tile.adds ? sums[row][v] + Load(c, count) : sums[row][v], count);
    }
  }
}

template <int Height = kStrip, int Vectors = kPanelVectors>
void MultiplyAnyTile(int64_t height, const Tile& tile) {
  if constexpr (Height > 1) {
    if (height < Height) return MultiplyAnyTile<Height - 1, Vectors>(height, tile);
  }
  if constexpr (Vectors > 1) {
    if (tile.columns <= (Vectors - 1) * kLanes) return MultiplyAnyTile<Height, Vectors - 1>(height, tile);
  }
  MultiplyTile<Height, Vectors>(tile);
}

// The panels of b.data are b.row_stride rows long.
void MultiplyPanels(const Product& p) {
  for (int64_t row = 0; row < p.m; row += kStrip) {
    const Matrix strip = {p.a.data + row * p.a.row_stride, p.a.row_stride, p.a.column_stride};
    for (int64_t column = 0; column < p.n; column += kPanel) {
      MultiplyAnyTile(p.m - row, {p.k, Min(kPanel, p.n - column), strip, p.b.data + column * p.b.row_stride,
                                  p.c + row * p.c_stride + column, p.c_stride, p.adds});
    }
  }
}

void Transpose8(const float* from, int64_t stride, float* to) {
  using Eight = float __attribute__((ext_vector_type(8)));
  Eight rows[8];
  for (int i = 0; i < 8; ++i) __builtin_memcpy(&rows[i], from + i * stride, sizeof(Eight));
  for (int round = 0; round < 3; ++round) {
    Eight mixed[8];
    for (int i = 0; i < 4; ++i) {
      mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    for (int i = 0; i < 8; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < 8; ++i) __builtin_memcpy(to + i * kPanel, &rows[i], sizeof(Eight));
}

void PackPanel(Matrix b, int64_t depth, int64_t columns, float* panel) {
  // Lanes past the end are never stored, but whatever was there could be denormal, and slow.
  for (int64_t k = 0; columns % kLanes != 0 && k < depth; ++k) Store(panel + k * kPanel + columns / kLanes * kLanes, 0);
  const int64_t turned_columns = b.row_stride == 1 ? columns / 8 * 8 : 0;
  const int64_t turned_depth = depth / 8 * 8;
  for (int64_t n = 0; n < turned_columns; n += 8) {
    for (int64_t k = 0; k < turned_depth; k += 8)
      Transpose8(b.data + n * b.column_stride + k, b.column_stride, panel + k * kPanel + n);
  }
  for (int64_t k = turned_columns == columns ? turned_depth : 0; k < depth; ++k) {
    for (int64_t n = k < turned_depth ? turned_columns : 0; n < columns; ++n)
      panel[k * kPanel + n] = b.data[k * b.row_stride + n * b.column_stride];
  }
}

void Pack(Matrix b, int64_t depth, int64_t columns, float* packed) {
  if (b.column_stride != 1) {
    for (int64_t n = 0; n < columns; n += kPanel)
      PackPanel({b.data + n * b.column_stride, b.row_stride, b.column_stride}, depth, Min(kPanel, columns - n),
                packed + n * depth);
    return;
  }
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t n = 0; n < columns; n += kLanes) {
      __builtin_prefetch(b.data + (k + 4) * b.row_stride + n);
      Store(packed + n / kPanel * kPanel * depth + k * kPanel + n % kPanel,
            Load(b.data + k * b.row_stride + n, columns - n));
    }
  }
}

// A strip of a transposed matrix would use a sliver of each cache line. Each store's tail is overwritten by the next.
void GatherStrips(Matrix a, int64_t rows, int64_t depth, float* room) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = a.data + k * a.column_stride;
    for (int64_t row = 0; row < rows + 16; row += 16) __builtin_prefetch(from + 4 * a.column_stride + row);
    for (int64_t row = 0; row < rows; row += kStrip) {
      const Vector values = Load(from + row, rows - row);
      __builtin_memcpy(room + row / kStrip * kStripRoom + k * kStrip, &values, 8 * sizeof(float));
    }
  }
}

// For at most kDepth rows of b, and kColumns of its columns, which are packed.
void MultiplyBlock(const Product& p, float* room) {
  const bool gathers = p.a.row_stride == 1 && p.a.column_stride > kRows;
  for (int64_t row = 0; row < p.m; row += kStrip) {
    Matrix strip = {p.a.data + row * p.a.row_stride, p.a.row_stride, p.a.column_stride};
    const float* next = strip.data + kStrip * strip.row_stride;
    if (gathers) {
      if (row % kRows == 0) GatherStrips(strip, Min(kRows, p.m - row), p.k, room);
      strip = {room + row % kRows / kStrip * kStripRoom, 1, kStrip};
    }
    for (int64_t column = 0; column < p.n; column += kPanel) {
      // The next strip is fetched a little with each tile.
      for (int64_t k = column; p.a.column_stride == 1 && k < Min(column + kPanel, p.k); k += 16) {
        for (int i = 0; i < kStrip; ++i) __builtin_prefetch(next + i * p.a.row_stride + k, 0, 2);
      }
      MultiplyAnyTile(p.m - row, {p.k, Min(kPanel, p.n - column), strip, p.b.data + column * p.k,
                                  p.c + row * p.c_stride + column, p.c_stride, p.adds});
    }
  }
}

void Multiply(const Product& p, float* scratch) {
  for (int64_t column = 0; column < p.n; column += kColumns) {
    const int64_t columns = Min(kColumns, p.n - column);
    for (int64_t k = 0; k < p.k; k += kDepth) {
      const int64_t depth = Min(kDepth, p.k - k);
      Pack({p.b.data + k * p.b.row_stride + column * p.b.column_stride, p.b.row_stride, p.b.column_stride}, depth,
           columns, scratch);
      const Matrix a = {p.a.data + k * p.a.column_stride, p.a.row_stride, p.a.column_stride};
      MultiplyBlock({p.m, columns, depth, a, {scratch, depth, 0}, p.c + column, p.c_stride, p.adds || k > 0},
                    scratch + kDepth * kColumns);
    }
  }
}

void MultiplyPacked(const Product& p) {
  for (int64_t column = 0; column < p.n; column += kPanel) {
    for (int64_t k = 0; k < p.k; k += kDepth) {
      MultiplyPanels({p.m,
                      Min(kPanel, p.n - column),
                      Min(kDepth, p.k - k),
                      {p.a.data + k * p.a.column_stride, p.a.row_stride, p.a.column_stride},
                      {p.b.data + column * p.k + k * kPanel, p.k, 0},
                      p.c + column,
                      p.c_stride,
                      p.adds || k > 0});
    }
  }
}

static_assert(kProductScratch == kDepth * kColumns + kRows / kStrip * kStripRoom);

}  // namespace

Products MakeProducts() { return {kPanel, Multiply, MultiplyPacked}; }

}  // namespace dalle2::simd::DALLE2_ISA
