#include "dalle2/distributed/platform/gpu.h"

namespace dalle2 {

std::string CudaVersion() { return ""; }
std::string NcclVersion() { return ""; }

absl::StatusOr<std::vector<Gpu>> ListGpus() { return std::vector<Gpu>(); }

at::Device UseGpu(int /*index*/) { LOG(FATAL) << "this build has no CUDA"; }

at::Tensor PinnedZeros(int64_t /*elements*/) { LOG(FATAL) << "this build has no CUDA"; }
int64_t PeakReservedBytes(at::Device /*gpu*/) { LOG(FATAL) << "this build has no CUDA"; }

c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                  const World& /*world*/, std::chrono::milliseconds /*timeout*/) {
  LOG(FATAL) << "this build has no NCCL";
}

}  // namespace dalle2
