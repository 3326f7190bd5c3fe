// A config that a Python trainer stored in its checkpoint.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

// Takes dicts, lists, numbers and strings, pydantic's models, and JSON as text. None becomes null, and so does any
// other object. A pickle's booleans become 0 and 1, which JsonSection reads as booleans.
absl::StatusOr<Json> ConfigAsJson(const Pickled& value);

}  // namespace dalle2
