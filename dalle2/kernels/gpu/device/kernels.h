// The list of all kernels. kernels.cu compiles each for the GPU, and host_runner.cc for the host.
#pragma once

#include "dalle2/kernels/gpu/device/activations.h"
#include "dalle2/kernels/gpu/device/group_norm.h"
#include "dalle2/kernels/gpu/device/positions.h"
#include "dalle2/kernels/gpu/device/random.h"
#include "dalle2/kernels/gpu/device/reduce.h"
#include "dalle2/kernels/gpu/device/row_norm.h"
#include "dalle2/kernels/gpu/device/softmax.h"
#include "dalle2/kernels/gpu/device/updates.h"

#define DALLE2_FOR_EACH_KERNEL(X) \
  X(AdamWStep)                    \
  X(CopySpans)                    \
  X(CrossEntropyBackward)         \
  X(CrossEntropyForward)          \
  X(Dropout)                      \
  X(GatedBackward)                \
  X(GatedForward)                 \
  X(GroupNormBackward)            \
  X(GroupNormForward)             \
  X(Noise)                        \
  X(Rotary)                       \
  X(RowNormBackward)              \
  X(RowNormForward)               \
  X(SoftmaxBackward)              \
  X(SoftmaxForward)               \
  X(SumRows)                      \
  X(TokenShift)

namespace dalle2::gpu {

// A kernel's symbol in the compiled code.
#define DALLE2_NAME_KERNEL(Kernel) \
  inline const char* SymbolOf(const Kernel&) { return "dalle2_" #Kernel; }
DALLE2_FOR_EACH_KERNEL(DALLE2_NAME_KERNEL)
#undef DALLE2_NAME_KERNEL

}  // namespace dalle2::gpu
