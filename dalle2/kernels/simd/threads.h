// Loops on LibTorch's own OpenMP threads.
#pragma once

#include <cstdint>
#include <functional>

namespace dalle2 {

int ComputeThreads();

// Gives each thread one run of [0, count), of at least `least` if it can. `work` must not throw.
void InShares(int64_t count, int64_t least, const std::function<void(int64_t begin, int64_t end)>& work);

// This thread's, aligned for any vector. It is valid until its next call.
float* Scratch(int64_t floats);

}  // namespace dalle2
