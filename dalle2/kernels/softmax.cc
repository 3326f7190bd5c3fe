#include "dalle2/kernels/softmax.h"

#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/kernels/gpu/softmax.h"

namespace dalle2 {

at::Tensor Softmax(const at::Tensor& x, int64_t dim) {
  if (!gpu::Uses(gpu::kSoftmax, x)) return x.softmax(dim);
  if (dim == x.dim() - 1 && gpu::FitsSoftmax(x.size(dim))) return gpu::Softmax(x);
  // Autocast leaves a softmax alone if it names its type.
  return x.softmax(dim, x.scalar_type());
}

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& labels) {
  if (gpu::Uses(gpu::kCrossEntropy, logits)) return gpu::CrossEntropy(logits, labels);
  return at::cross_entropy_loss(logits.flatten(0, -2).to(at::kFloat), labels.flatten(), {}, at::Reduction::None)
      .view(labels.sizes());
}

}  // namespace dalle2
