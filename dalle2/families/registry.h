// The one place that knows all model families.
#pragma once

#include <memory>
#include <vector>

#include "dalle2/families/family.h"

namespace dalle2 {

// A config with no model gets a family that reads whatever the data holds, and cannot be trained.
std::shared_ptr<const Family> MakeFamily(const Config& config);

// Each family, with an empty section as its config. They can say which files are theirs.
std::vector<std::shared_ptr<const Family>> AllFamilies();

}  // namespace dalle2
