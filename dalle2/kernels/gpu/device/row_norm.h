// y = dropout(affine(normalize(x))) + residual, along the last dimension. To normalize is to give a row mean 0 and
// variance 1, as layer norm does, or to scale it to unit length.
//
// A row stays in the registers of `lanes` threads, so it is read once. A block has a run of one sample's rows.
#pragma once

#include "dalle2/kernels/gpu/device/affine.h"
#include "dalle2/kernels/gpu/device/random.h"
#include "dalle2/kernels/gpu/device/reduce.h"

namespace dalle2::gpu {

struct RowNormOperands {
  Rows x;
  Affine affine;
  bool unit_length;
  float epsilon;  // Added to the variance, or the least length to divide by.
  int lanes;
  int64_t sample_rows;
  int64_t run_rows;
  int64_t runs;       // Of each sample.
  float* statistics;  // [rows, 2]: what is subtracted, and what the rest is multiplied by.
  bool gated;         // A row of x is twice as wide. What is normalized is its first half times the SiLU of its second.
  DropoutMask mask;
  int64_t mask_rows;  // Of each sample, whose elements dropout numbers.
};

DALLE2_DEVICE Pack LoadGate(const RowNormOperands& k, const Place& place) {
  return Load(k.x, {place.row, place.column + k.affine.channels, place.count});
}

// What is to be normalized.
DALLE2_DEVICE Pack LoadInput(const RowNormOperands& k, const Place& place) {
  Pack x = Load(k.x, place);
  if (!k.gated) return x;
  const Pack gate = LoadGate(k, place);
  DALLE2_FOR_PACK(i) x[i] *= Silu(gate[i]);
  return x;
}

// Writes the gradient of x, from that of what was normalized.
DALLE2_DEVICE void StoreInputGradient(const RowNormOperands& k, const Place& place, Pack gradient, const Array& dx) {
  const int64_t width = k.affine.channels;
  if (!k.gated) return Store(dx, place.row * width + place.column, place.count, gradient);
  const Pack gate = LoadGate(k, place);
  Pack d_gate = Load(k.x, place);
  DALLE2_FOR_PACK(i) {
    d_gate[i] *= gradient[i] * SiluSlope(gate[i]);
    gradient[i] *= Silu(gate[i]);
  }
  Store(dx, 2 * place.row * width + place.column, place.count, gradient);
  Store(dx, (2 * place.row + 1) * width + place.column, place.count, d_gate);
}

DALLE2_DEVICE void Drop(const RowNormOperands& k, const Place& place, Pack& pack) {
  if (k.mask.keeps_all()) return;
  const int64_t sample = place.row / k.mask_rows;
  k.mask.Apply(sample, (place.row - sample * k.mask_rows) * k.affine.channels + place.column, pack);
}

struct RowNormTile {
  DALLE2_DEVICE RowNormTile(const RowNormOperands& k, const Thread& thread)
      : sample(thread.block() / k.runs),
        begin(sample * k.sample_rows + thread.block() % k.runs * k.run_rows),
        end(Min(begin + k.run_rows, (sample + 1) * k.sample_rows)),
        step(thread.count() / k.lanes),
        row(thread.index() / k.lanes),
        column(thread.index() % k.lanes * kPack),
        count(PackCount(column, k.affine.channels)) {}

  // The thread's place when the block works on the rows from `first` on.
  DALLE2_DEVICE Place At(int64_t first) const { return {first + row, column, first + row < end ? count : 0}; }

  int64_t sample;
  int64_t begin;
  int64_t end;
  int step;
  int row;
  int column;
  int count;
};

struct RowNormForward {
  static constexpr int kMaxThreads = 512;

  RowNormOperands in;
  Rows residual;  // Optional.
  Array y;
};

DALLE2_DEVICE void Run(const RowNormForward& k, const Thread& thread) {
  const RowNormOperands& in = k.in;
  const RowNormTile tile(in, thread);
  const int width = in.affine.channels;
  const Line line(in.affine, tile.sample, tile.column, tile.count);
  for (int64_t first = tile.begin; first < tile.end; first += tile.step) {
    const Place place = tile.At(first);
    Pack x = LoadInput(in, place);
    Pack y = Load(k.residual, place);
    float mean = 0;
    if (!in.unit_length) {
      DALLE2_FOR_PACK(i) mean += x[i];
      mean = SumRow(thread, in.lanes, mean) / width;
      DALLE2_FOR_PACK(i) x[i] = i < place.count ? x[i] - mean : 0;
    }
    float squares = 0;
    DALLE2_FOR_PACK(i) squares += x[i] * x[i];
    squares = SumRow(thread, in.lanes, squares);
    const float spread = sqrtf(in.unit_length ? squares : squares / width + in.epsilon);
    const float inverse = 1 / (in.unit_length && spread < in.epsilon ? in.epsilon : spread);
    DALLE2_FOR_PACK(i) x[i] = line.Output(i, x[i] * inverse);
    Drop(in, place, x);
    DALLE2_FOR_PACK(i) y[i] += x[i];
    Store(k.y, place.row * width + place.column, place.count, y);
    if (place.column == 0 && place.count > 0) {
      in.statistics[2 * place.row] = mean;
      in.statistics[2 * place.row + 1] = inverse;
    }
  }
}

struct RowNormBackward {
  static constexpr int kMaxThreads = 512;

  RowNormOperands in;
  Rows dy;
  Array dx;
  // Each block's part of the gradients, as [blocks, 2, channels]. Both are optional.
  Array d_gain_bias;
  Array d_scale_shift;
};

// With n for the normalized input and g for its gradient, dx = inverse * (g - mean(g) - n * mean(g * n)) for a layer
// norm, and inverse * (g - n * sum(g * n)) for unit length.
DALLE2_DEVICE void Run(const RowNormBackward& k, const Thread& thread) {
  const RowNormOperands& in = k.in;
  const RowNormTile tile(in, thread);
  const int64_t width = in.affine.channels;
  const Line line(in.affine, tile.sample, tile.column, tile.count);
  Pack d_slope;
  Pack d_offset;
  for (int64_t first = tile.begin; first < tile.end; first += tile.step) {
    const Place place = tile.At(first);
    Pack normalized = LoadInput(in, place);
    Pack g = Load(k.dy, place);
    Drop(in, place, g);
    const float mean = place.count > 0 ? in.statistics[2 * place.row] : 0;
    const float inverse = place.count > 0 ? in.statistics[2 * place.row + 1] : 0;
    float along_ones = 0;
    float along_normalized = 0;
    DALLE2_FOR_PACK(i) {
      normalized[i] = i < place.count ? (normalized[i] - mean) * inverse : 0;
      const float dh = line.GradientOfH(i, normalized[i], g[i]);
      d_slope[i] += dh * normalized[i];
      d_offset[i] += dh;
      g[i] = dh * line.slope(i);
      along_ones += g[i];
      along_normalized += g[i] * normalized[i];
    }
    along_normalized = SumRow(thread, in.lanes, along_normalized);
    if (in.unit_length) {
      along_ones = 0;
      // A row shorter than epsilon was divided by a constant.
      if (inverse >= 1 / in.epsilon) along_normalized = 0;
    } else {
      along_ones = SumRow(thread, in.lanes, along_ones) / width;
      along_normalized /= width;
    }
    DALLE2_FOR_PACK(i) g[i] = inverse * (g[i] - along_ones - normalized[i] * along_normalized);
    StoreInputGradient(in, place, g, k.dx);
  }
  if (!k.d_gain_bias.present() && !k.d_scale_shift.present()) return;
  d_slope = SumColumn(thread, in.lanes, d_slope);
  d_offset = SumColumn(thread, in.lanes, d_offset);
  if (tile.row > 0) return;
  line.StoreGainAndBiasGradients(k.d_gain_bias, 2 * thread.block() * width, d_slope, d_offset);
  line.StoreScaleAndShiftGradients(k.d_scale_shift, 2 * thread.block() * width, d_slope, d_offset);
}

}  // namespace dalle2::gpu
