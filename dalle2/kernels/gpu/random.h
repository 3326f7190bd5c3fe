// The GPU's side of base/rng.h.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/kernels/gpu/device/random.h"

namespace dalle2::gpu {

// [samples, elements] in fp32.
at::Tensor MakeNoise(Distribution distribution, const RandomStream& stream, int64_t samples, int64_t elements,
                     at::Device device);

DropoutMask MaskOf(const RandomStream& stream, double drop_probability);

// `x` holds `samples`, one after another.
at::Tensor Drop(const at::Tensor& x, int64_t samples, const DropoutMask& mask);

}  // namespace dalle2::gpu
