// All that a kernel may ask of the machine. Under nvcc these are CUDA's intrinsics. Under any other compiler they go to
// host_runner.cc, which runs the same kernels without a GPU.
//
// A kernel is a struct of arguments and a function `Run(const Arguments&, const Thread&)`. Grids and blocks have one
// dimension, and a block is whole warps. All threads of a block must reach each Sync(), and all of a warp each
// ShuffleXor().
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define DALLE2_DEVICE __device__ __forceinline__
#define DALLE2_UNROLL _Pragma("unroll")
#else
#include <bit>
#define DALLE2_DEVICE inline
#define DALLE2_UNROLL
#endif

namespace dalle2::gpu {

constexpr int kWarp = 32;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_floats = 0;
};

// The widest load or store of one thread. Its address must be a multiple of its size.
struct Words {
  uint32_t word[4];
};

#ifdef __CUDACC__

struct Thread {
  DALLE2_DEVICE int index() const { return threadIdx.x; }
  DALLE2_DEVICE int count() const { return blockDim.x; }
  DALLE2_DEVICE int64_t block() const { return blockIdx.x; }
  DALLE2_DEVICE float* shared() const {
    extern __shared__ float memory[];
    return memory;
  }
  DALLE2_DEVICE void Sync() const { __syncthreads(); }
  DALLE2_DEVICE float ShuffleXor(float value, int mask) const { return __shfl_xor_sync(0xFFFFFFFF, value, mask); }
};

DALLE2_DEVICE Words ReadWords(const void* address) {
  const uint4 words = *static_cast<const uint4*>(address);
  return {{words.x, words.y, words.z, words.w}};
}
DALLE2_DEVICE void WriteWords(void* address, const Words& words) {
  *static_cast<uint4*>(address) = make_uint4(words.word[0], words.word[1], words.word[2], words.word[3]);
}
DALLE2_DEVICE float FloatFromBits(uint32_t bits) { return __uint_as_float(bits); }
DALLE2_DEVICE uint32_t BitsOfFloat(float value) { return __float_as_uint(value); }
DALLE2_DEVICE float FloatFromHalf(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
DALLE2_DEVICE uint16_t RoundToHalf(float value) { return __half_as_ushort(__float2half_rn(value)); }
DALLE2_DEVICE uint16_t RoundToBFloat16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
DALLE2_DEVICE float FastExp(float x) { return __expf(x); }
DALLE2_DEVICE float FastDivide(float a, float b) { return __fdividef(a, b); }

#else

// What the threads of a block share on the host.
class HostBlock {
 public:
  virtual ~HostBlock() = default;
  virtual float* shared() = 0;
  virtual void Sync(int thread) = 0;
  virtual float ShuffleXor(int thread, float value, int mask) = 0;
};

class Thread {
 public:
  Thread(HostBlock& team, int64_t block, int index, int count)
      : team_(team), block_(block), index_(index), count_(count) {}

  int index() const { return index_; }
  int count() const { return count_; }
  int64_t block() const { return block_; }
  float* shared() const { return team_.shared(); }
  void Sync() const { team_.Sync(index_); }
  float ShuffleXor(float value, int mask) const { return team_.ShuffleXor(index_, value, mask); }

 private:
  HostBlock& team_;
  int64_t block_;
  int index_;
  int count_;
};

// A GPU faults on a misaligned address, and so do these.
inline Words ReadWords(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Words) != 0) __builtin_trap();
  Words words;
  std::memcpy(&words, address, sizeof(Words));
  return words;
}
inline void WriteWords(void* address, const Words& words) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Words) != 0) __builtin_trap();
  std::memcpy(address, &words, sizeof(Words));
}
inline float FloatFromBits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t BitsOfFloat(float value) { return std::bit_cast<uint32_t>(value); }
inline float FloatFromHalf(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline uint16_t RoundToHalf(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }
inline uint16_t RoundToBFloat16(float value) {
  const uint32_t bits = BitsOfFloat(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
inline float FastExp(float x) { return std::exp(x); }
inline float FastDivide(float a, float b) { return a / b; }

#endif

// The thread's number in the whole grid.
DALLE2_DEVICE int64_t GlobalIndex(const Thread& thread) { return thread.block() * thread.count() + thread.index(); }

DALLE2_DEVICE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace dalle2::gpu
