// Describes a safetensors file as a pickle describes what torch.save wrote, so that one importer reads both.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/compat/made_values.h"
#include "dalle2/io/formats/safetensors.h"

namespace dalle2 {

// Returns the state_dict, in which each tensor's storage has the tensor's key. If the metadata describes the model, as
// that of `convert export` does, returns a dict of those entries that has the state_dict under "model".
absl::StatusOr<const Pickled*> DescribeSafetensors(const SafetensorsFile& file, MadeValues& made);

}  // namespace dalle2
