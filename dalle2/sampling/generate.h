// From prompts to images: the prior, the decoder and its upsamplers, with one of them in memory at a time.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/sampling/generation_inputs.h"

namespace dalle2 {

// Takes the number of the first of some results, and those, on the host: images in [0, 1], or a lone prior's
// embeddings.
using ResultSink = std::function<absl::Status(int64_t first, const at::Tensor& results)>;

// Image i depends on its inputs, the seed and i, and not on the batch that it is drawn in.
absl::Status Generate(Cascade& cascade, const GenerationRequest& request, const GenerationInputs& inputs,
                      const Job& job, const ResultSink& sink);

}  // namespace dalle2
