#pragma once

#include <cstdint>

namespace dalle2 {

enum class Split : uint8_t { kTrain, kVal, kTest, kAll };

}  // namespace dalle2
