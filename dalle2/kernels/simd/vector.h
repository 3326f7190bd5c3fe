// A register of floats, as wide as the instruction set that this file is compiled for.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "dalle2/kernels/simd/routines.h"

namespace dalle2::simd::DALLE2_ISA {

#ifdef __AVX512F__
inline constexpr int kLanes = 16;
inline constexpr int kPanelVectors = 4;
#else
inline constexpr int kLanes = 8;
inline constexpr int kPanelVectors = 2;
#endif
inline constexpr int64_t kPanel = int64_t{kLanes} * kPanelVectors;

using Vector = float __attribute__((ext_vector_type(kLanes)));
using Integers = int32_t __attribute__((ext_vector_type(kLanes)));

inline int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

inline Vector Load(const float* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof(x));
  return x;
}

inline void Store(float* to, Vector x) { __builtin_memcpy(to, &x, sizeof(x)); }

// Of the first `count` lanes, or of all if it is larger. The others load as 0.
#ifdef __AVX512F__
inline __mmask16 First(int64_t count) { return (1U << Min(count, kLanes)) - 1; }
inline Vector Load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(First(count), from); }
inline void Store(float* to, Vector x, int64_t count) { _mm512_mask_storeu_ps(to, First(count), x); }
#else
inline __m256i First(int64_t count) {
  return __builtin_bit_cast(__m256i, Integers{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count));
}
inline Vector Load(const float* from, int64_t count) {
  return count >= kLanes ? Load(from) : Vector(_mm256_maskload_ps(from, First(count)));
}
inline void Store(float* to, Vector x, int64_t count) {
  count >= kLanes ? Store(to, x) : _mm256_maskstore_ps(to, First(count), x);
}
#endif

}  // namespace dalle2::simd::DALLE2_ISA
