// What each block costs, found by running it forward on one and on two blank samples. The weights take no memory, so a
// model of any size can be measured.
#pragma once

#include <vector>

#include "dalle2/distributed/parallel/pipeline.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// For n samples: fixed + n * each.
struct Growth {
  double fixed = 0;
  double each = 0;

  double At(int64_t samples) const { return fixed + each * static_cast<double>(samples); }
};

struct BlockCost {
  Growth flops;       // Of its convolutions and matrix products, in their plain forms.
  Growth kept_bytes;  // Until its backward: its outputs, and what autograd saves.
  Growth output_bytes;
  bool runs_backward = true;
  // The FLOPs of a step over those of the forward pass. Backward adds 1 for the inputs' gradients and 1 for the
  // weights'.
  double step_factor = 3;
};

// The device is the meta GPU, which takes no time, or the CPU, which really computes. It works on a copy of the task.
std::vector<BlockCost> MeasureBlocks(const Task& task, const Executor::Options& options);

// The blocks of each pipeline stage.
std::vector<BlockRange> CutStages(const std::vector<BlockCost>& costs, int stages, int64_t micro_batch);

}  // namespace dalle2
