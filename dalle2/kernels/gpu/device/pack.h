// How kernels read and write memory. A thread takes 8 neighbouring elements at a time, a pack, and computes in fp32.
//
// An operand's type is a run-time value, so one compiled kernel serves any mix of fp32, fp16 and bf16. The branch is
// the same for all threads. A whole, aligned pack moves in 16-byte words, and any other element by element. The
// arithmetic is the same in both cases, so a result does not depend on where its operands lie.
#pragma once

#include "dalle2/kernels/gpu/device/thread.h"

namespace dalle2::gpu {

constexpr int kPack = 8;

// Loops over the elements of a pack.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name that the loop declares.
#define DALLE2_FOR_PACK(i) DALLE2_UNROLL for (int i = 0; (i) < kPack; ++(i))

struct Pack {
  DALLE2_DEVICE float& operator[](int i) { return values[i]; }
  DALLE2_DEVICE float operator[](int i) const { return values[i]; }

  float values[kPack] = {};
};

enum class Type : int32_t { kFloat, kHalf, kBFloat16 };

// Dense memory. An optional operand that is absent has no data, reads as zeros, and ignores writes.
struct Array {
  DALLE2_DEVICE bool present() const { return data != nullptr; }

  void* data = nullptr;
  Type type = Type::kFloat;
};

// Where each row of a strided tensor begins. A row is the last dimension, and is dense.
struct RowMap {
  static constexpr int kMaxDims = 4;

  DALLE2_DEVICE int64_t Offset(int64_t row) const {
    int64_t offset = 0;
    for (int dim = 0; dim + 1 < dims; ++dim) {
      const int64_t outer = row / sizes[dim];
      offset += (row - outer * sizes[dim]) * strides[dim];
      row = outer;
    }
    return offset + row * strides[dims - 1];
  }

  // Of the other dimensions, innermost first. Those that are dense in one another count as one.
  int dims = 1;
  int64_t sizes[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};
};

struct Rows {
  Array array;
  RowMap map;
};

// How many elements from `first` on are in a pack, if there are `size` in all.
DALLE2_DEVICE int PackCount(int64_t first, int64_t size) {
  return first >= size ? 0 : static_cast<int>(Min(size - first, kPack));
}

DALLE2_DEVICE bool IsWholeAndAligned(const void* address, int count) {
  return count == kPack && reinterpret_cast<uintptr_t>(address) % sizeof(Words) == 0;
}

DALLE2_DEVICE float Widen(Type type, uint32_t bits) {
  return type == Type::kHalf ? FloatFromHalf(bits) : FloatFromBits(bits << 16);
}

DALLE2_DEVICE uint16_t Narrow(Type type, float value) {
  return type == Type::kHalf ? RoundToHalf(value) : RoundToBFloat16(value);
}

DALLE2_DEVICE float LoadOne(const Array& array, int64_t index) {
  if (!array.present()) return 0;
  if (array.type == Type::kFloat) return static_cast<const float*>(array.data)[index];
  return Widen(array.type, static_cast<const uint16_t*>(array.data)[index]);
}

DALLE2_DEVICE void StoreOne(const Array& array, int64_t index, float value) {
  if (!array.present()) return;
  if (array.type == Type::kFloat) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<uint16_t*>(array.data)[index] = Narrow(array.type, value);
  }
}

// The elements after the first `count` are zero.
DALLE2_DEVICE Pack Load(const Array& array, int64_t index, int count) {
  Pack pack;
  if (!array.present() || count == 0) return pack;
  if (array.type == Type::kFloat) {
    const float* from = static_cast<const float*>(array.data) + index;
    if (IsWholeAndAligned(from, count)) {
      const Words halves[2] = {ReadWords(from), ReadWords(from + 4)};
      DALLE2_FOR_PACK(i) pack[i] = FloatFromBits(halves[i / 4].word[i % 4]);
    } else {
      DALLE2_FOR_PACK(i) pack[i] = i < count ? from[i] : 0;
    }
    return pack;
  }
  const uint16_t* from = static_cast<const uint16_t*>(array.data) + index;
  Words words = {};
  if (IsWholeAndAligned(from, count)) {
    words = ReadWords(from);
  } else {
    DALLE2_FOR_PACK(i) words.word[i / 2] |= (i < count ? uint32_t{from[i]} : 0) << (i % 2 * 16);
  }
  if (array.type == Type::kHalf) {
    DALLE2_FOR_PACK(i) pack[i] = Widen(Type::kHalf, words.word[i / 2] >> (i % 2 * 16));
  } else {
    DALLE2_FOR_PACK(i) pack[i] = Widen(Type::kBFloat16, words.word[i / 2] >> (i % 2 * 16));
  }
  return pack;
}

// Writes the first `count` elements.
DALLE2_DEVICE void Store(const Array& array, int64_t index, int count, const Pack& pack) {
  if (!array.present() || count == 0) return;
  if (array.type == Type::kFloat) {
    float* to = static_cast<float*>(array.data) + index;
    if (IsWholeAndAligned(to, count)) {
      Words halves[2];
      DALLE2_FOR_PACK(i) halves[i / 4].word[i % 4] = BitsOfFloat(pack[i]);
      WriteWords(to, halves[0]);
      WriteWords(to + 4, halves[1]);
    } else {
      DALLE2_FOR_PACK(i) {
        if (i < count) to[i] = pack[i];
      }
    }
    return;
  }
  Words words = {};
  if (array.type == Type::kHalf) {
    DALLE2_FOR_PACK(i) words.word[i / 2] |= uint32_t{RoundToHalf(pack[i])} << (i % 2 * 16);
  } else {
    DALLE2_FOR_PACK(i) words.word[i / 2] |= uint32_t{RoundToBFloat16(pack[i])} << (i % 2 * 16);
  }
  uint16_t* to = static_cast<uint16_t*>(array.data) + index;
  if (IsWholeAndAligned(to, count)) {
    WriteWords(to, words);
  } else {
    DALLE2_FOR_PACK(i) {
      if (i < count) to[i] = words.word[i / 2] >> (i % 2 * 16);
    }
  }
}

// A pack's place in a matrix. With a count of 0 it is outside, and nothing is read or written.
struct Place {
  int64_t row;
  int64_t column;
  int count;
};

// For kernels that give each thread one pack of a matrix.
DALLE2_DEVICE Place PlaceOf(const Thread& thread, int64_t rows, int64_t width) {
  const int64_t packs = (width + kPack - 1) / kPack;
  const int64_t row = GlobalIndex(thread) / packs;
  const int64_t column = (GlobalIndex(thread) - row * packs) * kPack;
  return {row, column, row < rows ? PackCount(column, width) : 0};
}

DALLE2_DEVICE Pack Load(const Rows& rows, const Place& place) {
  return Load(rows.array, rows.map.Offset(place.row) + place.column, place.count);
}

DALLE2_DEVICE void Store(const Rows& rows, const Place& place, const Pack& pack) {
  Store(rows.array, rows.map.Offset(place.row) + place.column, place.count, pack);
}

}  // namespace dalle2::gpu
