// Kernels over many parameters in one launch: copies between types and layouts, and the optimizer's step. A block has
// kSpanBlock elements of one span, and finds that span by bisection.
#pragma once

#include "dalle2/kernels/gpu/device/pack.h"

namespace dalle2::gpu {

constexpr int kSpanThreads = 256;
constexpr int kSpanBlock = kSpanThreads * kPack;

// The last of `spans` whose first_block is not after the thread's block.
template <typename Span>
DALLE2_DEVICE const Span& SpanOf(const Thread& thread, const Span* spans, int count) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (spans[middle].first_block <= thread.block()) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return spans[low];
}

// Walks through a list of matrices, and gives each element's index in the list of their transposes. A filter of
// [channels, taps] is channels-last when it is transposed.
class TransposedIndex {
 public:
  DALLE2_DEVICE TransposedIndex(int64_t index, int rows, int columns) : rows_(rows), columns_(columns) {
    const int64_t rows_before = index / columns;
    row_ = rows_before % rows;
    column_ = index - rows_before * columns;
    matrix_ = (rows_before - row_) * columns;
  }

  DALLE2_DEVICE int64_t Next() {
    const int64_t index = matrix_ + int64_t{column_} * rows_ + row_;
    if (++column_ < columns_) return index;
    column_ = 0;
    if (++row_ < rows_) return index;
    row_ = 0;
    matrix_ += int64_t{rows_} * columns_;
    return index;
  }

 private:
  int rows_;
  int columns_;
  int row_;
  int column_;
  int64_t matrix_;
};

struct CopySpan {
  Array to;
  Array from;  // Absent means zeros.
  int64_t size;
  int64_t first_block;
  // Unless both are 1, `to` is matrices of this shape, and `from` is their transposes.
  int rows;
  int columns;
};

// to = from, or to += from. The spans are arguments, which may take 4 KB.
struct CopySpans {
  static constexpr int kMaxThreads = kSpanThreads;
  static constexpr int kMaxSpans = 64;

  CopySpan spans[kMaxSpans];
  int count;
  bool adds;
};

DALLE2_DEVICE void Run(const CopySpans& k, const Thread& thread) {
  const CopySpan& span = SpanOf(thread, k.spans, k.count);
  const int64_t index = (thread.block() - span.first_block) * kSpanBlock + thread.index() * kPack;
  const int count = PackCount(index, span.size);
  Pack pack;
  if (span.rows == 1) {
    pack = Load(span.from, index, count);
  } else {
    TransposedIndex source(index, span.rows, span.columns);
    DALLE2_FOR_PACK(i) pack[i] = i < count ? LoadOne(span.from, source.Next()) : 0;
  }
  if (k.adds) {
    const Pack before = Load(span.to, index, count);
    DALLE2_FOR_PACK(i) pack[i] += before[i];
  }
  Store(span.to, index, count, pack);
}

struct AdamWSpan {
  Array weights;
  Array gradients;
  Array first_moments;
  Array second_moments;
  Array averages;  // Optional.
  Array copy;      // Optional: it gets the new weights too.
  int64_t size;
  int64_t first_block;
  // Unless both are 1, the weights are matrices of this shape, and the copy is their transposes.
  int rows;
  int columns;
  bool decays;
};

// Unscales and clips the gradients, takes AdamW's step (Loshchilov and Hutter, 2019), and moves the EMA.
struct AdamWStep {
  static constexpr int kMaxThreads = kSpanThreads;

  const AdamWSpan* spans;
  int count;
  // Scalars on the device, so that the host need not wait for the gradients' norm.
  const float* skipped;
  const float* divisor;
  const float* updates;
  float lr;
  float decay;        // lr * weight_decay
  float first_rate;   // 1 - beta1
  float second_rate;  // 1 - beta2
  float epsilon;
  float ema_rate;  // 1 - the EMA's decay, or 0 if the EMA does not move at this step.
};

// 1 - beta^t. This form keeps its digits when beta is close to 1.
DALLE2_DEVICE float BiasCorrection(float rate, float updates) { return -expm1f(updates * log1pf(-rate)); }

DALLE2_DEVICE void Run(const AdamWStep& k, const Thread& thread) {
  if (*k.skipped != 0) return;
  const AdamWSpan span = SpanOf(thread, k.spans, k.count);
  const int64_t index = (thread.block() - span.first_block) * kSpanBlock + thread.index() * kPack;
  const int count = PackCount(index, span.size);
  if (count == 0) return;
  Pack weights = Load(span.weights, index, count);
  const Pack gradients = Load(span.gradients, index, count);
  Pack first = Load(span.first_moments, index, count);
  Pack second = Load(span.second_moments, index, count);
  const float divisor = *k.divisor;
  const float step_size = k.lr / BiasCorrection(k.first_rate, *k.updates);
  const float root_of_correction = sqrtf(BiasCorrection(k.second_rate, *k.updates));
  const float decay = span.decays ? k.decay : 0;
  DALLE2_FOR_PACK(i) {
    const float gradient = gradients[i] / divisor;
    first[i] += k.first_rate * (gradient - first[i]);
    second[i] += k.second_rate * (gradient * gradient - second[i]);
    weights[i] -= decay * weights[i];
    weights[i] -= step_size * first[i] / (sqrtf(second[i]) / root_of_correction + k.epsilon);
  }
  Store(span.weights, index, count, weights);
  Store(span.first_moments, index, count, first);
  Store(span.second_moments, index, count, second);
  if (k.ema_rate > 0) {
    Pack averages = Load(span.averages, index, count);
    DALLE2_FOR_PACK(i) averages[i] = averages[i] * (1 - k.ema_rate) + weights[i] * k.ema_rate;
    Store(span.averages, index, count, averages);
  }
  if (span.rows == 1) {
    Store(span.copy, index, count, weights);
    return;
  }
  TransposedIndex destination(index, span.rows, span.columns);
  DALLE2_FOR_PACK(i) {
    if (i < count) StoreOne(span.copy, destination.Next(), weights[i]);
  }
}

}  // namespace dalle2::gpu
