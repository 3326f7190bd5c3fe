// y = affine(group_norm(x + input_bias)) + residual, on [samples, pixels, channels]. The input bias is that of the
// convolution that made x.
//
// A block has one tile: one group of one sample, over a run of pixels. Each direction has two phases, one that sums and
// one that applies the sums. With a single run, one launch does both, and reads x from the cache the second time. With
// several, each phase is a launch, and the runs' sums pass through `run_sums`.
#pragma once

#include "dalle2/kernels/gpu/device/affine.h"
#include "dalle2/kernels/gpu/device/reduce.h"

namespace dalle2::gpu {

struct GroupNormOperands {
  Array x;
  Array input_bias;  // Optional.
  Affine affine;
  int64_t pixels;
  int64_t run_pixels;
  int runs;
  int groups;
  float* statistics;  // [samples, groups, 2]: the mean, and the inverse of the standard deviation.
  Array run_sums;
  bool sums;
  bool applies;
};

// A thread's part of its block's tile: a pack of channels, at every `rows`th pixel.
struct GroupNormTile {
  DALLE2_DEVICE GroupNormTile(const GroupNormOperands& k, const Thread& thread)
      : sample(thread.block() / k.groups / k.runs),
        run(thread.block() / k.groups % k.runs),
        group(thread.block() % k.groups),
        width(k.affine.channels / k.groups),
        lanes((width + kPack - 1) / kPack),
        rows(thread.count() / lanes),
        row(thread.index() / lanes),
        channel(group * width + thread.index() % lanes * kPack),
        count(row < rows ? PackCount(channel, (group + 1) * width) : 0),
        begin((sample * k.pixels + run * k.run_pixels + row) * k.affine.channels + channel),
        end((sample * k.pixels + Min((run + 1) * k.run_pixels, k.pixels)) * k.affine.channels),
        step(int64_t{rows} * k.affine.channels),
        size(static_cast<float>(k.pixels) * width) {}

  int64_t sample;
  int run;
  int group;
  int width;  // Of the group.
  int lanes;
  int rows;
  int row;
  int channel;
  int count;
  int64_t begin;  // The thread's indices in x.
  int64_t end;
  int64_t step;
  float size;  // Of the group, over all runs.
};

struct GroupNormForward {
  static constexpr int kMaxThreads = 256;

  GroupNormOperands in;  // run_sums is [samples, runs, groups, 2].
  Array residual;        // Optional.
  Array y;
  float epsilon;
};

DALLE2_DEVICE void Run(const GroupNormForward& k, const Thread& thread) {
  const GroupNormOperands& in = k.in;
  const GroupNormTile tile(in, thread);
  // The sums are of differences from one element of the group, so that a large mean does not swamp the variance.
  const int first_channel = tile.group * tile.width;
  const int64_t middle = (tile.sample * in.pixels + in.pixels / 2) * in.affine.channels;
  const float pivot = LoadOne(in.x, middle + first_channel) + LoadOne(in.input_bias, first_channel);
  Pack offset = Load(in.input_bias, tile.channel, tile.count);
  DALLE2_FOR_PACK(i) offset[i] = i < tile.count ? offset[i] - pivot : 0;

  float sum = 0;
  float squares = 0;
  if (in.sums) {
    for (int64_t index = tile.begin; index < tile.end; index += tile.step) {
      const Pack x = Load(in.x, index, tile.count);
      DALLE2_FOR_PACK(i) {
        const float difference = x[i] + offset[i];
        sum += difference;
        squares += difference * difference;
      }
    }
  } else {
    for (int run = thread.index(); run < in.runs; run += thread.count()) {
      const int64_t block = (tile.sample * in.runs + run) * in.groups + tile.group;
      sum += LoadOne(in.run_sums, 2 * block);
      squares += LoadOne(in.run_sums, 2 * block + 1);
    }
  }
  sum = SumBlock(thread, sum);
  squares = SumBlock(thread, squares);
  if (!in.applies) {
    if (thread.index() < 2)
      StoreOne(in.run_sums, 2 * thread.block() + thread.index(), thread.index() == 0 ? sum : squares);
    return;
  }

  const float mean = sum / tile.size;
  const float variance = squares / tile.size - mean * mean;
  const float inverse = 1 / sqrtf((variance < 0 ? 0 : variance) + k.epsilon);
  if (tile.run == 0 && thread.index() == 0) {
    float* statistics = in.statistics + 2 * (tile.sample * in.groups + tile.group);
    statistics[0] = pivot + mean;
    statistics[1] = inverse;
  }
  const Line line(in.affine, tile.sample, tile.channel, tile.count);
  for (int64_t index = tile.begin; index < tile.end; index += tile.step) {
    const Pack x = Load(in.x, index, tile.count);
    Pack y = Load(k.residual, index, tile.count);
    DALLE2_FOR_PACK(i) y[i] += line.Output(i, (x[i] + offset[i] - mean) * inverse);
    Store(k.y, index, tile.count, y);
  }
}

struct GroupNormBackward {
  static constexpr int kMaxThreads = 256;

  GroupNormOperands in;  // run_sums is [samples, runs, 3, channels].
  Array dy;
  Array dx;
  Array d_scale_shift;  // Optional.
  Array d_parameters;   // [samples, 3, channels]: each sample's part for the gain, the bias and the input bias.
};

// With n for the normalized input and g for its gradient, dx = inverse * (g - mean(g) - n * mean(g * n)).
DALLE2_DEVICE void Run(const GroupNormBackward& k, const Thread& thread) {
  const GroupNormOperands& in = k.in;
  const GroupNormTile tile(in, thread);
  const int64_t channels = in.affine.channels;
  const float* statistics = in.statistics + 2 * (tile.sample * in.groups + tile.group);
  const float inverse = statistics[1];
  Pack offset = Load(in.input_bias, tile.channel, tile.count);
  DALLE2_FOR_PACK(i) offset[i] = i < tile.count ? offset[i] - statistics[0] : 0;
  const Line line(in.affine, tile.sample, tile.channel, tile.count);

  Pack d_slope;
  Pack d_offset;
  Pack sum_of_normalized;
  if (in.sums) {
    for (int64_t index = tile.begin; index < tile.end; index += tile.step) {
      const Pack x = Load(in.x, index, tile.count);
      const Pack dy = Load(k.dy, index, tile.count);
      DALLE2_FOR_PACK(i) {
        const float normalized = (x[i] + offset[i]) * inverse;
        const float dh = line.GradientOfH(i, normalized, dy[i]);
        d_slope[i] += dh * normalized;
        d_offset[i] += dh;
        sum_of_normalized[i] += normalized;
      }
    }
  } else {
    for (int run = tile.row; run < in.runs; run += tile.rows) {
      const int64_t index = 3 * (tile.sample * in.runs + run) * channels + tile.channel;
      const Pack terms[3] = {Load(in.run_sums, index, tile.count), Load(in.run_sums, index + channels, tile.count),
                             Load(in.run_sums, index + 2 * channels, tile.count)};
      DALLE2_FOR_PACK(i) {
        d_slope[i] += terms[0][i];
        d_offset[i] += terms[1][i];
        sum_of_normalized[i] += terms[2][i];
      }
    }
  }
  d_slope = SumColumn(thread, tile.lanes, d_slope);
  d_offset = SumColumn(thread, tile.lanes, d_offset);
  sum_of_normalized = SumColumn(thread, tile.lanes, sum_of_normalized);
  if (!in.applies) {
    if (tile.row > 0) return;
    const int64_t index = 3 * (tile.sample * in.runs + tile.run) * channels + tile.channel;
    Store(in.run_sums, index, tile.count, d_slope);
    Store(in.run_sums, index + channels, tile.count, d_offset);
    Store(in.run_sums, index + 2 * channels, tile.count, sum_of_normalized);
    return;
  }

  float mean_g = 0;
  float mean_gn = 0;
  if (tile.row == 0) {
    DALLE2_FOR_PACK(i) {
      mean_g += line.slope(i) * d_offset[i];
      mean_gn += line.slope(i) * d_slope[i];
    }
  }
  mean_g = SumBlock(thread, mean_g) / tile.size;
  mean_gn = SumBlock(thread, mean_gn) / tile.size;
  if (tile.run == 0 && tile.row == 0) {
    line.StoreGainAndBiasGradients(k.d_parameters, 3 * tile.sample * channels, d_slope, d_offset);
    line.StoreScaleAndShiftGradients(k.d_scale_shift, 2 * tile.sample * channels, d_slope, d_offset);
    Pack sum_of_dx;
    DALLE2_FOR_PACK(i) {
      sum_of_dx[i] = inverse * (line.slope(i) * d_offset[i] - in.pixels * mean_g - sum_of_normalized[i] * mean_gn);
    }
    Store(k.d_parameters, (3 * tile.sample + 2) * channels + tile.channel, tile.count, sum_of_dx);
  }
  for (int64_t index = tile.begin; index < tile.end; index += tile.step) {
    const Pack x = Load(in.x, index, tile.count);
    const Pack dy = Load(k.dy, index, tile.count);
    Pack dx;
    DALLE2_FOR_PACK(i) {
      const float normalized = (x[i] + offset[i]) * inverse;
      dx[i] = inverse * (line.slope(i) * line.GradientOfH(i, normalized, dy[i]) - mean_g - normalized * mean_gn);
    }
    Store(k.dx, index, tile.count, dx);
  }
}

}  // namespace dalle2::gpu
