// Reductions within a block, in a fixed order. The block's threads form a matrix, with `lanes` neighbours in each row.
// All threads of the block must call these, and all that took part in a reduction get its result.
#pragma once

#include "dalle2/kernels/gpu/device/pack.h"

namespace dalle2::gpu {

// `lanes` is a power of two up to a warp, or a multiple of a warp. It needs a shared float for each warp.
template <typename Combine>
DALLE2_DEVICE float ReduceRow(const Thread& thread, int lanes, float value, Combine combine) {
  for (int mask = 1; mask < lanes && mask < kWarp; mask *= 2) value = combine(value, thread.ShuffleXor(value, mask));
  if (lanes <= kWarp) return value;
  float* of_warps = thread.shared();
  if (thread.index() % kWarp == 0) of_warps[thread.index() / kWarp] = value;
  thread.Sync();
  const int warps = lanes / kWarp;
  const int first = thread.index() / lanes * warps;
  value = of_warps[first];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warps[first + warp]);
  thread.Sync();
  return value;
}

DALLE2_DEVICE float SumRow(const Thread& thread, int lanes, float value) {
  return ReduceRow(thread, lanes, value, [](float a, float b) { return a + b; });
}

DALLE2_DEVICE float MaxRow(const Thread& thread, int lanes, float value) {
  return ReduceRow(thread, lanes, value, [](float a, float b) { return fmaxf(a, b); });
}

DALLE2_DEVICE float SumBlock(const Thread& thread, float value) { return SumRow(thread, thread.count(), value); }

// Adds up the packs of each column. `lanes` may be any number, and threads after the last whole row add nothing. It
// needs a shared pack for each thread.
DALLE2_DEVICE Pack SumColumn(const Thread& thread, int lanes, Pack pack) {
  const int rows = thread.count() / lanes;
  if (rows == 1) return pack;
  const int row = thread.index() / lanes;
  float* own = thread.shared() + thread.index();
  DALLE2_FOR_PACK(i) own[i * thread.count()] = pack[i];
  thread.Sync();
  for (int remaining = rows; remaining > 1; remaining = (remaining + 1) / 2) {
    const int half = (remaining + 1) / 2;
    if (row + half < remaining) {
      DALLE2_FOR_PACK(i) own[i * thread.count()] += own[i * thread.count() + half * lanes];
    }
    thread.Sync();
  }
  DALLE2_FOR_PACK(i) pack[i] = thread.shared()[i * thread.count() + thread.index() % lanes];
  thread.Sync();
  return pack;
}

// sums[m, :] = the sum over r of terms[m, r, :]. It finishes the reductions that span several blocks.
struct SumRows {
  static constexpr int kMaxThreads = 256;
  static constexpr int kLanes = 4;  // So a block has 32 columns.

  Array terms;
  Array sums;
  int64_t rows;
  int64_t width;
};

DALLE2_DEVICE void Run(const SumRows& k, const Thread& thread) {
  constexpr int kColumns = SumRows::kLanes * kPack;
  const int64_t strips = (k.width + kColumns - 1) / kColumns;
  const int64_t matrix = thread.block() / strips;
  const int64_t column = thread.block() % strips * kColumns + thread.index() % SumRows::kLanes * kPack;
  const int count = PackCount(column, k.width);
  Pack sum;
  for (int64_t row = thread.index() / SumRows::kLanes; row < k.rows; row += thread.count() / SumRows::kLanes) {
    const Pack term = Load(k.terms, (matrix * k.rows + row) * k.width + column, count);
    DALLE2_FOR_PACK(i) sum[i] += term[i];
  }
  sum = SumColumn(thread, SumRows::kLanes, sum);
  if (thread.index() < SumRows::kLanes) Store(k.sums, matrix * k.width + column, count, sum);
}

}  // namespace dalle2::gpu
