// Whether a kernel of ours runs, or its plain form in ATen. These are for fp32 on a CPU with AVX2 or AVX-512.
// gpu/selection.h answers the same for a GPU.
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

// Sets the limit of all threads to kNone for good, as train.kernels=plain asks.
void UseOnlyPlainForms();

// Whether the limit is kNone. A GPU then runs the plain forms too.
bool WantsPlainForms();

// For RECORD_FUNCTION: tells traffic.h that a kernel reads and writes `count` times the size of `x`.
inline std::vector<c10::IValue> PassesOver(const at::Tensor& x, int64_t count) {
  return {count * static_cast<int64_t>(x.nbytes())};
}

// For a backward pass, whose forward pass had routines.
const simd::Routines& CurrentRoutines();

}  // namespace dalle2
