// What a model in training reads in order to generate the images of grid.prompts.
//
//   The model reads      It gets
//   tokens, encodings    those of the prompt
//   an image embedding   that of a prior earlier in its recipe, or else CLIP's embedding of the prompt
//   a small image        what the earlier stages of its recipe generate from the prompt
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/encoders/encoders.h"

namespace dalle2 {

// Returns a batch on the host with a row for each prompt. If the model cannot be prompted, it warns and returns an
// empty one. `encoders` are those that training has loaded, and `frozen` also has those that made its stored
// embeddings. One rank calls it.
absl::StatusOr<TensorMap> GridPromptInputs(const Family& family, const Encoders& encoders,
                                           const std::vector<FrozenModel>& frozen, const Path& run_folder,
                                           const Job& job);

}  // namespace dalle2
