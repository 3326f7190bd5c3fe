// Rotary embeddings, and DALL-E's token shift. Both are linear, and each kernel also computes its own transpose, which
// is its backward pass.
#pragma once

#include "dalle2/kernels/gpu/device/pack.h"

namespace dalle2::gpu {

// Turns the first `pairs` pairs of neighbours in each row, and copies the rest.
struct Rotary {
  static constexpr int kMaxThreads = 256;

  Rows x;
  Rows cos;
  Rows sin;
  Rows y;
  int64_t rows;
  int64_t width;
  int64_t pairs;
  bool transposed;
};

DALLE2_DEVICE void Run(const Rotary& k, const Thread& thread) {
  const Place place = PlaceOf(thread, k.rows, k.width);
  if (place.count == 0) return;
  const Pack x = Load(k.x, place);
  const Place angles = {place.row, place.column / 2, PackCount(place.column, 2 * k.pairs) / 2};
  const Pack cos = Load(k.cos, angles);
  const Pack sin = Load(k.sin, angles);
  Pack y = x;
  DALLE2_FOR_PACK(i) {
    const bool subtracts = (i % 2 == 0) != k.transposed;
    if (i / 2 < angles.count) y[i] = x[i] * cos[i / 2] + x[i ^ 1] * (subtracts ? -sin[i / 2] : sin[i / 2]);
  }
  Store(k.y, place, y);
}

// A sequence is `text` tokens, and then an image row by row. An image token takes its first quarter from the token
// above, and its second from the one to its left. A text token takes both from the one before it. Where there is no
// such token, the quarter is zero.
struct TokenShift {
  static constexpr int kMaxThreads = 256;

  Array x;  // [samples, tokens, 4 * quarter]
  Array y;
  int64_t samples;
  int64_t tokens;
  int64_t quarter;
  int64_t text;
  int64_t side;
  bool transposed;
};

// How far back a token takes one of its first two quarters from.
DALLE2_DEVICE int64_t ShiftDistance(const TokenShift& k, int64_t token, int quarter) {
  return quarter == 0 && token >= k.text ? k.side : 1;
}

DALLE2_DEVICE bool HasNeighbour(const TokenShift& k, int64_t token, int quarter) {
  if (token < k.text) return token > 0;
  return quarter == 0 ? token - k.text >= k.side : (token - k.text) % k.side > 0;
}

DALLE2_DEVICE void Run(const TokenShift& k, const Thread& thread) {
  const Place place = PlaceOf(thread, 4 * k.samples * k.tokens, k.quarter);
  const int quarter = place.row % 4;
  const int64_t token = place.row / 4 % k.tokens;
  int64_t offset = 0;
  bool reads = true;
  if (quarter < 2) {
    const int64_t distance = ShiftDistance(k, token, quarter);
    const int64_t receiver = k.transposed ? token + distance : token;
    offset = k.transposed ? distance : -distance;
    reads = receiver < k.tokens && HasNeighbour(k, receiver, quarter);
  }
  const Pack pack = Load(k.x, (place.row + 4 * offset) * k.quarter + place.column, reads ? place.count : 0);
  Store(k.y, place.row * k.quarter + place.column, place.count, pack);
}

}  // namespace dalle2::gpu
