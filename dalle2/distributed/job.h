// Makes this process a rank of a job: it meets the others, and takes its device, its cores and its network.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/distributed/comm/world.h"
#include "dalle2/distributed/platform/gpu.h"
#include "dalle2/distributed/platform/host.h"

namespace dalle2 {

struct DeviceChoice {
  at::Device device = at::kCPU;
  std::optional<Gpu> gpu;
  std::string description;  // "the CPU, as no GPU was found"
};

// Loads the driver and selects this rank's GPU among those that it can see.
absl::StatusOr<DeviceChoice> ChooseDevice(TrainConfig::Device wanted, int local_rank, const Host& host);

// An error if two ranks have one GPU, or if only some have one.
absl::Status CheckDevicesDiffer(Communicator& group, const DeviceChoice& choice);

struct Job {
  std::unique_ptr<Communicator> group = GroupOfOne();
  at::Device device = at::kCPU;
  at::ScalarType precision = at::kFloat;
  int data_threads = 1;
  bool on_null_gpu = false;                  // The device is tools/null_gpu, which computes nothing.
  std::vector<std::string> kernel_warnings;  // One for each GPU kernel that failed its check.
};

// All ranks succeed or fail together, once they have met.
absl::StatusOr<Job> JoinJob(const World& world, const Config& config);

// JoinJob in two halves, between which ranks may be left out. After the first, the ranks have met and chosen devices.
struct Meeting {
  World world;
  std::unique_ptr<Communicator> group;
  DeviceChoice choice;
};
absl::StatusOr<Meeting> MeetRanks(World world, const Config& config);
absl::StatusOr<Job> JoinJob(Meeting meeting, const Config& config);

}  // namespace dalle2
