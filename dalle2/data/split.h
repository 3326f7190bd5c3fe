#pragma once

namespace dalle2 {

enum class Split { kTrain, kVal, kTest, kAll };

}  // namespace dalle2
