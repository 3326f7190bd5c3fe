// What the runtime's files share of the devices.
#pragma once

#include <cuda_runtime_api.h>

namespace null_gpu {

// The calling thread's.
int CurrentDevice();

cudaDeviceProp PropertiesOf(int device);

// Returns the error, and keeps it for cudaGetLastError.
cudaError_t Fail(cudaError_t error);

// Whether the pointer is in device memory, which the host cannot touch.
bool OnDevice(const void* pointer);

}  // namespace null_gpu
