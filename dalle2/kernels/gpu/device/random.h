// The random numbers of base/rng.cc, made on the device. Each is a function of a key, the sample's ordinal and the
// element's index, so a backward pass makes dropout's mask again and nothing is stored.
#pragma once

#include "dalle2/kernels/gpu/device/pack.h"

namespace dalle2::gpu {

struct RandomStream {
  uint64_t key;
  int64_t first_sample;
};

// Philox4x32-10 (Salmon et al., 2011), with the counter laid out as in at::Philox4_32.
DALLE2_DEVICE Words Philox(uint64_t key, uint64_t subsequence, uint64_t offset) {
  Words counter = {{static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32),
                    static_cast<uint32_t>(subsequence), static_cast<uint32_t>(subsequence >> 32)}};
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
  DALLE2_UNROLL for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.word[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.word[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.word[1] ^ low_key, static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.word[3] ^ high_key, static_cast<uint32_t>(first)}};
    low_key += 0x9E3779B9;
    high_key += 0xBB67AE85;
  }
  return counter;
}

// As Mix in base/hash.h.
DALLE2_DEVICE uint64_t SplitMix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// As Rng::DeviceBits, for one sample.
class HashedBits {
 public:
  DALLE2_DEVICE HashedBits(const RandomStream& stream, int64_t sample)
      : key_(SplitMix(SplitMix(stream.key) ^ (stream.first_sample + sample))) {}

  DALLE2_DEVICE int32_t At(int64_t index) const { return Murmur(key_ ^ Murmur(index)); }

 private:
  DALLE2_DEVICE static uint32_t Murmur(uint32_t bits) {
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B;
    return (bits ^ (bits >> 13)) * 0xC2B2AE35;
  }

  uint32_t key_;
};

enum class Distribution : int32_t {
  kUniform,        // Rng::Uniform
  kNormal,         // Rng::Normal
  kHashedUniform,  // Rng::DeviceUniform
};

struct Noise {
  static constexpr int kMaxThreads = 256;

  Array y;  // [samples, elements]
  int64_t samples;
  int64_t elements;
  RandomStream stream;
  Distribution distribution;
};

DALLE2_DEVICE void Run(const Noise& k, const Thread& thread) {
  const Place place = PlaceOf(thread, k.samples, k.elements);
  if (place.count == 0) return;
  Pack y;
  if (k.distribution == Distribution::kHashedUniform) {
    const HashedBits bits(k.stream, place.row);
    DALLE2_FOR_PACK(i) y[i] = (static_cast<float>(bits.At(place.column + i) >> 9) + (0x1p22F + 0.5F)) * 0x1p-23F;
  } else {
    const uint64_t sample = k.stream.first_sample + place.row;
    const Words bits[2] = {Philox(k.stream.key, sample, place.column / 4),
                           Philox(k.stream.key, sample, place.column / 4 + 1)};
    DALLE2_FOR_PACK(i) y[i] = static_cast<float>(bits[i / 4].word[i % 4] >> 8) * 0x1p-24F;
  }
  if (k.distribution == Distribution::kNormal) {
    constexpr float kTwoPi = 6.283185307F;
    DALLE2_UNROLL for (int i = 0; i < kPack; i += 2) {
      const float radius = sqrtf(-2 * logf(1 - y[i]));
      const float angle = y[i + 1] * kTwoPi;
      y[i] = radius * cosf(angle);
      y[i + 1] = radius * sinf(angle);
    }
  }
  Store(k.y, place.row * k.elements + place.column, place.count, y);
}

// With the defaults it keeps everything.
struct DropoutMask {
  DALLE2_DEVICE bool keeps_all() const { return keep_probability == 1 && threshold == INT32_MIN; }

  // The pack starts at element `index` of `sample`.
  DALLE2_DEVICE void Apply(int64_t sample, int64_t index, Pack& pack) const {
    if (keeps_all()) return;
    const HashedBits bits(stream, sample);
    DALLE2_FOR_PACK(i) pack[i] = pack[i] * (bits.At(index + i) >= threshold ? 1 : 0) / keep_probability;
  }

  RandomStream stream = {};
  int64_t threshold = INT32_MIN;  // An element with lower bits is dropped.
  float keep_probability = 1;
};

// It is its own backward pass.
struct Dropout {
  static constexpr int kMaxThreads = 256;

  Array x;  // [samples, elements]
  Array y;
  int64_t samples;
  int64_t elements;
  DropoutMask mask;
};

DALLE2_DEVICE void Run(const Dropout& k, const Thread& thread) {
  const Place place = PlaceOf(thread, k.samples, k.elements);
  const int64_t index = place.row * k.elements + place.column;
  Pack pack = Load(k.x, index, place.count);
  k.mask.Apply(place.row, place.column, pack);
  Store(k.y, index, place.count, pack);
}

}  // namespace dalle2::gpu
