// Finds a model's state_dict in what people save, and presents it as the Python trainers' own files have it.
//
// A state_dict may be wrapped in three ways, all at once:
//   - in a dict, as DeepSpeed's {"module": ...}, Lightning's {"state_dict": ...} or a training loop's own;
//   - by DistributedDataParallel, torch.compile and their kin, which add a part such as "module." to each key;
//   - by a module that has the model as an attribute, such as a trainer or a LightningModule.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/made_values.h"
#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

// For example, "unets.0.to_out.bias" for "_orig_mod.unets.0.module.to_out.bias".
std::string WithoutWrapperNames(std::string_view key);

// Returns a bare state_dict, or a dict that has it under "model", or under "weights" if it has DALLE-pytorch's
// "hparams". A value with no state_dict in it is returned as it is. It is an error if several could be meant.
// `notes` gets a line for whatever is left out.
absl::StatusOr<const Pickled*> Unwrap(const Pickled& saved, MadeValues& made, std::vector<std::string>& notes);

}  // namespace dalle2
