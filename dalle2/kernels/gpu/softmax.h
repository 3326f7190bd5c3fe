// Softmax and cross entropy on a GPU, with their gradients. Both keep only their logits.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/kernels/gpu/device/random.h"

namespace dalle2::gpu {

struct SoftmaxOptions {
  double scale = 1;
  // The same for all samples: it has the shape of `x` without the batch. If it has fewer columns than `x`, the others
  // are padding, and their results are zero.
  at::Tensor bias;
  DropoutMask dropout;
};

bool FitsSoftmax(int64_t width);

// dropout(softmax(x * scale + bias)) along the last dimension, in autocast's type.
at::Tensor Softmax(const at::Tensor& x, const SoftmaxOptions& options = {});

// From [..., classes] and [...] to [...] in fp32.
at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& labels);

}  // namespace dalle2::gpu
