// A rank's peak GPU memory, found by taking real steps on the meta GPU. So it counts what autocast and autograd keep,
// the buffers of the layout, and what the caching allocator loses to fragmentation.
#pragma once

#include <functional>

#include "dalle2/distributed/parallel/mesh.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// What the allocator reserves on the rank that needs most, through two steps, a validation and the start of sampling,
// plus a margin. The layout is that of `config`, but the state is counted as if it were not offloaded. `make_encoder`
// gives stand-ins for the frozen encoders, and is called for each pipeline stage.
int64_t SimulateGpuPeak(const Task& task, const Config& config, const MeshShape& shape, at::ScalarType precision,
                        const std::function<Encoder()>& make_encoder);

}  // namespace dalle2
