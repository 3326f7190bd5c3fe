// From prompts to pictures: the prior, the decoder and its upsamplers, with one of them in memory at a time.
#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/tasks/draw_inputs.h"

namespace dalle2 {

// Takes the number of the first of some results, and those, on the host: pictures in [0, 1], or a lone prior's
// embeddings.
using ResultSink = std::function<absl::Status(int64_t first, const at::Tensor& results)>;

// Picture i depends on its inputs, the seed and i, and not on the batch that it is drawn in.
absl::Status Draw(Chain& chain, const DrawRequest& request, const DrawInputs& inputs, const Job& job,
                  const ResultSink& sink);

// Guides the decoders. Each list has one value for each, or one for all. A single scale passes over the upsamplers that
// have no condition.
absl::Status SetDecoderSamplers(const std::vector<int>& steps, const std::vector<double>& cond_scales, Chain& chain);

}  // namespace dalle2
