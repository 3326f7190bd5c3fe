// The resizing of resize-right, the library that DALLE2-pytorch uses.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// Resizes a map to `size`, [height, width], by Catmull-Rom's cubic with zeros beyond the edge. Shrinking is
// antialiased.
at::Tensor ResizeCubic(const at::Tensor& x, at::IntArrayRef size);

}  // namespace dalle2
