// The GPU's kernels that write many parameters in one launch.
#pragma once

#include <vector>

#include "dalle2/base/torch.h"

namespace dalle2::gpu {

enum class Write { kOverwrite, kAdd };

// Copies or adds each of `from` to the tensor of the same shape in `to`. An undefined one counts as zeros. The types
// may differ, and either side may be channels-last. A pair with other strides takes a launch of its own.
void CopyEach(const Tensors& to, const Tensors& from, Write write = Write::kOverwrite);

// One pass over a model's state, for a step of training. It has the addresses in a table on the device, so the tensors
// must keep their memory.
class FusedAdamW {
 public:
  // The first five are flat, in fp32.
  struct Span {
    at::Tensor weights;
    at::Tensor gradients;
    at::Tensor first_moments;
    at::Tensor second_moments;
    at::Tensor averages;  // The EMA, or undefined.
    at::Tensor copy;      // Undefined, or it gets the new weights. It has any type, and may be channels-last.
    bool decays;
  };
  struct Step {
    double lr;
    double beta1;
    double beta2;
    double weight_decay;
    double epsilon;
    double ema_decay;  // 1 if the EMA does not move.
    // Scalars on the device, as in AdamW::Decision.
    at::Tensor skipped;
    at::Tensor divisor;
    at::Tensor updates;
  };

  explicit FusedAdamW(std::vector<Span> spans);

  void Run(const Step& step) const;

 private:
  std::vector<Span> spans_;
  at::Tensor table_;
  int64_t blocks_ = 0;
  int64_t bytes_ = 0;  // That a step reads and writes, apart from the EMA's.
  int64_t ema_bytes_ = 0;
};

}  // namespace dalle2::gpu
