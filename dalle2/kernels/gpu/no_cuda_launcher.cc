#include "dalle2/kernels/gpu/selection.h"

namespace dalle2::gpu {

Launcher CudaLauncher() { return nullptr; }

}  // namespace dalle2::gpu
