// A negative prompt takes the place of "no condition" in classifier-free guidance, in each stage that is guided:
//
//   output = negative_output + cond_scale * (prompt_output - negative_output)
//
// A decoder that reads image embeddings gets the one that the prior generates from the negative prompt.
#pragma once

#include "absl/status/status.h"
#include "dalle2/sampling/generation_inputs.h"

namespace dalle2 {

// An error if the inputs have a negative prompt and no stage is guided by it. It logs the stages that are not.
absl::Status CheckNegativePromptGuides(Cascade& cascade, const GenerationInputs& inputs);

// Whether a guided stage reads the image embedding that inputs.negative_prior makes.
bool NeedsNegativeImageEmbed(const Cascade& cascade, const GenerationInputs& inputs);

// Adds what the text encoder makes of a negative prompt's `tokens`, which are on the host, to a batch that is encoded.
void EncodeNegativePrompt(const Encoders& text_encoders, const Family& family, const Executor::Options& options,
                          const at::Tensor& tokens, TensorMap& batch);

}  // namespace dalle2
