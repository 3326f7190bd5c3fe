// The softmax of attention weights, with a bias and dropout, and the cross entropy of a vocabulary's logits. Neither
// stores probabilities in fp32: the backward passes compute them again from the logits.
#pragma once

#include "dalle2/kernels/gpu/device/random.h"
#include "dalle2/kernels/gpu/device/reduce.h"

namespace dalle2::gpu {

// y = dropout(softmax(x * scale + bias)) over the first `used` columns, and zero in the others, which are padding. A
// row stays in the registers of `lanes` threads.
struct SoftmaxOperands {
  Rows x;
  Rows bias;  // Optional.
  float scale;
  int64_t rows;
  int width;
  int used;
  int lanes;
  DropoutMask mask;
  int64_t sample_rows;  // Dropout numbers the elements of each sample, without the padding.
};

class SoftmaxRow {
 public:
  DALLE2_DEVICE SoftmaxRow(const SoftmaxOperands& k, const Thread& thread) : k_(k) {
    const int64_t row = GlobalIndex(thread) / k.lanes;
    const int column = thread.index() % k.lanes * kPack;
    place = {row, column, row < k.rows ? PackCount(column, k.width) : 0};
    const Place used = {row, column, row < k.rows ? PackCount(column, k.used) : 0};
    probabilities = Load(k.x, place);
    const Pack bias = Load(k.bias, used);
    float largest = -INFINITY;
    DALLE2_FOR_PACK(i) {
      probabilities[i] = i < used.count ? probabilities[i] * k.scale + bias[i] : -INFINITY;
      largest = fmaxf(largest, probabilities[i]);
    }
    largest = MaxRow(thread, k.lanes, largest);
    float sum = 0;
    DALLE2_FOR_PACK(i) {
      probabilities[i] = FastExp(probabilities[i] - largest);
      sum += probabilities[i];
    }
    const float inverse = 1 / SumRow(thread, k.lanes, sum);
    DALLE2_FOR_PACK(i) probabilities[i] *= inverse;
  }

  DALLE2_DEVICE void Drop(Pack& pack) const {
    const int64_t sample = place.row / k_.sample_rows;
    k_.mask.Apply(sample, (place.row - sample * k_.sample_rows) * k_.used + place.column, pack);
  }

  Place place;
  Pack probabilities;

 private:
  const SoftmaxOperands& k_;
};

struct SoftmaxForward {
  static constexpr int kMaxThreads = 512;

  SoftmaxOperands in;
  Array y;
};

DALLE2_DEVICE void Run(const SoftmaxForward& k, const Thread& thread) {
  const SoftmaxRow row(k.in, thread);
  Pack y = row.probabilities;
  row.Drop(y);
  Store(k.y, row.place.row * k.in.width + row.place.column, row.place.count, y);
}

struct SoftmaxBackward {
  static constexpr int kMaxThreads = 512;

  SoftmaxOperands in;
  Rows dy;
  Array dx;
};

DALLE2_DEVICE void Run(const SoftmaxBackward& k, const Thread& thread) {
  const SoftmaxRow row(k.in, thread);
  Pack g = Load(k.dy, row.place);
  row.Drop(g);
  float mean = 0;
  DALLE2_FOR_PACK(i) mean += g[i] * row.probabilities[i];
  mean = SumRow(thread, k.in.lanes, mean);
  DALLE2_FOR_PACK(i) g[i] = k.in.scale * row.probabilities[i] * (g[i] - mean);
  Store(k.dx, row.place.row * k.in.width + row.place.column, row.place.count, g);
}

// A block has one row. The loss of a label that is no class is NaN.
struct CrossEntropyForward {
  static constexpr int kMaxThreads = 256;

  Array logits;  // [rows, classes]
  const int64_t* labels;
  float* losses;
  float* log_sums;
  int64_t classes;
};

DALLE2_DEVICE void Run(const CrossEntropyForward& k, const Thread& thread) {
  const int64_t row = thread.block();
  // In one pass: the sum is rescaled whenever the maximum grows (Milakov and Gimelshein, 2018).
  float largest = -3e38F;
  float sum = 0;
  for (int64_t column = thread.index() * kPack; column < k.classes; column += thread.count() * kPack) {
    const int count = PackCount(column, k.classes);
    const Pack logits = Load(k.logits, row * k.classes + column, count);
    const float before = largest;
    DALLE2_FOR_PACK(i) largest = i < count ? fmaxf(largest, logits[i]) : largest;
    sum *= FastExp(before - largest);
    DALLE2_FOR_PACK(i) sum += i < count ? FastExp(logits[i] - largest) : 0;
  }
  const float largest_of_all = MaxRow(thread, thread.count(), largest);
  const float log_sum = largest_of_all + logf(SumBlock(thread, sum * FastExp(largest - largest_of_all)));
  if (thread.index() > 0) return;
  const int64_t label = k.labels[row];
  k.log_sums[row] = log_sum;
  k.losses[row] = label >= 0 && label < k.classes ? log_sum - LoadOne(k.logits, row * k.classes + label) : NAN;
}

struct CrossEntropyBackward {
  static constexpr int kMaxThreads = 256;

  Array logits;
  const int64_t* labels;
  const float* log_sums;
  Array d_losses;
  Array d_logits;
  int64_t rows;
  int64_t classes;
};

DALLE2_DEVICE void Run(const CrossEntropyBackward& k, const Thread& thread) {
  const Place place = PlaceOf(thread, k.rows, k.classes);
  if (place.count == 0) return;
  const int64_t index = place.row * k.classes + place.column;
  Pack pack = Load(k.logits, index, place.count);
  const float d_loss = LoadOne(k.d_losses, place.row);
  const float log_sum = k.log_sums[place.row];
  const int64_t label = k.labels[place.row];
  DALLE2_FOR_PACK(i) pack[i] = d_loss * (FastExp(pack[i] - log_sum) - (place.column + i == label ? 1 : 0));
  Store(k.d_logits, index, place.count, pack);
}

}  // namespace dalle2::gpu
