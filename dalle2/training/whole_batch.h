// For losses and scores that look across the global batch. `own` has a row for each sample of this rank's share.
#pragma once

#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/distributed/parallel/batch_split.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// Joins a result for each of the share's micro-batches into its rows. It leaves out the fillers.
TensorMap JoinMicroBatches(const BatchShare& share, const std::vector<TensorMap>& results);

// Copies this rank's rows to their slots in `all`.
void PutInSlots(const BatchShare& share, const at::Tensor& own, const at::Tensor& all);

// The rows of all ranks, in fp32, on all ranks.
TensorMap GatherBatch(Communicator& group, const BatchShare& share, const TensorMap& own);
// The same if all ranks have equally many, which follow one another.
TensorMap GatherBatch(Communicator& group, const TensorMap& own);

struct CoupledLoss {
  at::Tensor losses;  // Of this rank's samples.
  // Of the sum of all ranks' losses, for each of this rank's outputs. With these, each micro-batch can go backward by
  // itself (Gao et al., 2021).
  TensorMap gradients;
};

// For an objective that couples samples. It gives gradients only while autograd is on. With train.bitwise, each rank
// computes all of it, so that no sum depends on their number.
CoupledLoss LossOverWholeBatch(Communicator& group, const BatchShare& share, const Objective& objective,
                               const TensorMap& own);

}  // namespace dalle2
