// From the features of sets of images, [images, width], to one number. All of it is in double precision.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/config/watching.pb.h"

namespace dalle2 {

struct Estimate {
  double mean;
  double deviation;
};

// Between the Gaussians that fit the two sets. Each needs two rows.
double FrechetDistance(const at::Tensor& real, const at::Tensor& drawn);

// The squared maximum mean discrepancy, without bias. Subsets are at most as large as the smaller set.
Estimate KernelDistance(const at::Tensor& real, const at::Tensor& drawn, const EvaluateConfig::Kid& config);

// Over runs of consecutive rows.
Estimate InceptionScore(const at::Tensor& logits, int64_t splits);

// The rows in a random order, which is the same for each seed.
at::Tensor Shuffled(const at::Tensor& rows, uint64_t seed);

}  // namespace dalle2
