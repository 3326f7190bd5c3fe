// Whether a kernel of ours runs, or its plain form in ATen. Ours are for fp32 on a CPU with AVX2 or AVX-512.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/kernels/simd/routines.h"

namespace dalle2 {

// Null if the plain form is to run for `x`.
const simd::Routines* RoutinesFor(const at::Tensor& x);

// While it lives, this thread uses no wider instruction set than that. With kNone, each layer computes as its paper
// says.
class IsaLimit {
 public:
  explicit IsaLimit(simd::Isa isa);
  IsaLimit(const IsaLimit&) = delete;
  IsaLimit& operator=(const IsaLimit&) = delete;
  ~IsaLimit();

 private:
  simd::Isa before_;
};

// Whether that limit is kNone.
bool WantsPlainForms();

// For a backward pass, whose forward pass had routines.
const simd::Routines& CurrentRoutines();

}  // namespace dalle2
