// Representation alignment, REPA (Yu et al., 2024), around any denoiser and its objective.
//
// The network gains one block, "repa", right after the block whose output it reads. That block also reads
// keys::kPatchFeatures, and writes each sample's alignment loss. Only that loss travels on through a pipeline.
#pragma once

#include <memory>
#include <string>

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// The value of the network that is aligned.
struct HiddenLayer {
  std::string name;
  int64_t width;
  // 0 for a feature map, [batch, width, rows, columns]. For tokens, [batch, rows * columns, width], the pixels of the
  // image on each side of a token.
  int64_t token_pixels = 0;
};

Network WithRepaHead(const Network& network, const RepaConfig& config, const HiddenLayer& hidden);

// The objective's loss plus weight * (1 - mean cosine), for a network of WithRepaHead.
std::shared_ptr<const Objective> WithRepaLoss(std::shared_ptr<const Objective> objective, const RepaConfig& config,
                                              const HiddenLayer& hidden);

// Runs such a network on the inputs of the plain one. The head then computes nothing.
InferFn SkippingRepaHead(InferFn infer);

}  // namespace dalle2
