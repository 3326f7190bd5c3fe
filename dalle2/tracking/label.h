#pragma once

#include <string_view>

#include "dalle2/base/torch.h"

namespace dalle2 {

// Two lines of black text on white, [1, height, width] in [0, 1]. What does not fit ends in an ellipsis.
at::Tensor DrawLabel(std::string_view utf8, int64_t width);

}  // namespace dalle2
