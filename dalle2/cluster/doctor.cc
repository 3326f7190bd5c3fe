#include "dalle2/cluster/doctor.h"

#include <sys/file.h>
#include <unistd.h>

#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/cluster/node_checks.h"
#include "dalle2/distributed/comm/c10d_group.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/distributed/job.h"
#include "dalle2/distributed/platform/driver.h"
#include "dalle2/kernels/self_check.h"
#include "dalle2/tracking/progress.h"

namespace dalle2 {
namespace {

using enum Finding::Verdict;

Finding Failed(const std::string& check, const absl::Status& status) {
  return {check, kFailure, std::string(status.message())};
}

int64_t FreeBytes(const Path& folder) {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(folder, error);
  return error ? 0 : static_cast<int64_t>(space.available);
}

Finding CheckDriver(const Host& host) {
  const CudaBuild build = CudaBuild::Of(CudaVersion());
  if (build.major == 0) return {"driver", kOk, "none is needed: this build has no CUDA"};
  const absl::StatusOr<Driver> driver = ChooseDriver(build, host);
  if (!driver.ok()) return Failed("driver", driver.status());
  const std::string warning = DriverWarning(build, *driver);
  if (warning.empty()) return {"driver", kOk, driver->Describe()};
  return {"driver", kWarning, absl::StrCat(driver->Describe(), ". ", warning)};
}

// A convolution and a matrix product, so that cuDNN and cuBLAS are loaded and have code for this GPU.
Finding CheckDevice(const DeviceChoice& choice) {
  try {
    const at::Tensor image = at::conv2d(at::ones({1, 8, 18, 18}, choice.device), at::ones({8, 8, 3, 3}, choice.device));
    if (at::matmul(image[0][0], image[0][1]).min().item<float>() != 16 * 72 * 72) {
      return {"GPUs", kFailure,
              choice.description + " computes wrong results. Tell the site, and leave this node out."};
    }
  } catch (const c10::Error& error) {
    return {"GPUs", kFailure,
            absl::StrCat(error.what_without_backtrace(), " Check with nvidia-smi that the GPU is sound and free.")};
  }
  if (!choice.gpu) {
    const char* build = CudaVersion().empty() ? "the CUDA build" : "this";
    return {"GPUs", kWarning,
            absl::StrCat("training would use ", choice.description, ". For GPUs, run ", build, " on a GPU node.")};
  }
  return {"GPUs", kOk, absl::StrCat(choice.gpu->name, ", ", FormatBytes(choice.gpu->memory_bytes))};
}

Finding CheckFusedKernels(const DeviceChoice& choice) {
  std::map<gpu::Kernel, std::string> faults;
  try {
    faults = CheckKernels(choice.device, at::kHalf);
    if (choice.gpu->capability >= 80) faults.merge(CheckKernels(choice.device, at::kBFloat16));
  } catch (const c10::Error& error) {
    return {"kernels", kFailure, error.what_without_backtrace()};
  }
  if (faults.empty()) return {"kernels", kOk, absl::StrCat("all ", gpu::kKernelCount, " agree with their plain forms")};
  std::string text;
  for (const auto& [kernel, fault] : faults)
    absl::StrAppend(&text, "The kernel for ", gpu::kKernelNames[kernel], " ", fault, ". ");
  return {"kernels", kWarning, text + "Training would use the plain forms of these, which are slower."};
}

// Rank 0 writes a file, and the others look for it. The folder need not exist: its nearest parent stands in.
Finding CheckOutputFolder(Communicator& group, const Path& wanted) {
  const std::string check = "output folder";
  Path folder = std::filesystem::absolute(wanted).lexically_normal();
  while (!Exists(folder) && folder.has_relative_path()) folder = folder.parent_path();
  const Path probe = folder / group.AllGather(absl::StrCat(".dalle2-doctor-", std::random_device()()))[0];
  bool locks = true;
  int64_t free_bytes = 0;
  const absl::Status written = OnRankZero(group, [&]() -> absl::Status {
    RETURN_IF_ERROR(WriteFileAtomically(probe, "probe"));
    ASSIGN_OR_RETURN(const File file, File::OpenToAppend(probe));
    locks = flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0;
    free_bytes = FreeBytes(folder);
    return absl::OkStatus();
  });
  if (!written.ok())
    return {check, kFailure,
            absl::StrCat(written.message(),
                         " Give an --output_dir that you can write to, and bind it into the container.")};
  const bool seen = ReadFile(probe).value_or("") == "probe";
  locks = !AnyRank(group, !locks);
  if (group.rank() == 0) unlink(probe.c_str());
  free_bytes = std::stoll(group.AllGather(absl::StrCat(free_bytes))[0]);
  if (!seen)
    return {check, kFailure,
            folder.string() + " is not the folder that rank 0 sees. Give one on a file system that all nodes share."};
  const std::string found = absl::StrCat(folder.string(), ", ", FormatBytes(free_bytes), " free");
  if (free_bytes < int64_t{1} << 30)
    return {check, kWarning, found + ". A checkpoint takes 16 bytes for each parameter: make room."};
  if (!locks) return {check, kWarning, found + ", but it has no locks. Take care that only one job writes to a run."};
  return {check, kOk, found};
}

Finding CheckAllReduce(Communicator& group, at::Device device, int64_t bytes) {
  if (group.size() == 1) return {"all-reduce", kOk, "not timed with one rank. Run this under srun, or with --nproc."};
  constexpr int kRounds = 5;
  const at::Tensor values = at::empty({bytes / 4}, device);
  double fastest = INFINITY;
  bool right = true;
  for (int round = 0; round <= kRounds; ++round) {  // The first sets up the connections.
    values.fill_(group.rank() % 16 + 1)[0].item();
    AnyRank(group, false);
    const Stopwatch time;
    group.AllReduce(values)();
    values[0].item();
    if (round > 0) fastest = std::min(fastest, time.Seconds());
    right = right && (values == (at::arange(group.size()) % 16 + 1).sum().item()).all().item<bool>();
  }
  if (AnyRank(group, !right))
    return {"all-reduce", kFailure, "the sums are wrong. Halve the list of nodes to find the faulty one."};
  // Bus bandwidth, as nccl-tests defines it.
  const double rate = 2.0 * (group.size() - 1) / group.size() * static_cast<double>(bytes) / fastest;
  const std::string text =
      absl::StrFormat("%s over %d ranks by %s in %.1f ms: %.2f GB/s on the bus", FormatBytes(bytes), group.size(),
                      device.is_cuda() ? "NCCL" : "Gloo", 1e3 * fastest, rate / 1e9);
  return {"all-reduce", kOk, group.AllGather(text)[0]};
}

class Report {
 public:
  explicit Report(Communicator& group) : group_(group), hosts_(group.AllGather(HostName())) {}

  // Every rank adds its own finding for the same check. Returns whether none failed.
  bool Add(const Finding& finding) {
    const std::vector<std::string> all = group_.AllGather(static_cast<char>(finding.verdict) + finding.text);
    std::map<std::string, std::vector<int>> ranks_of;
    for (int rank = 0; rank < group_.size(); ++rank) ranks_of[all[rank]].push_back(rank);
    bool passed = true;
    for (const auto& [bytes, ranks] : ranks_of) {
      passed = passed && static_cast<Finding::Verdict>(bytes[0]) != kFailure;
      absl::StrAppendFormat(&diagnosis_.report, "%-8s %-14s %s%s\n", std::array{"ok", "warning", "FAILED"}[bytes[0]],
                            finding.check, ranks_of.size() == 1 ? "" : Where(ranks), bytes.substr(1));
    }
    diagnosis_.healthy = diagnosis_.healthy && passed;
    return passed;
  }

  size_t nodes() const { return std::set(hosts_.begin(), hosts_.end()).size(); }
  const Diagnosis& diagnosis() const { return diagnosis_; }

 private:
  std::string Where(const std::vector<int>& ranks) const {
    constexpr size_t kMostNamed = 8;
    std::vector<std::string> names;
    for (size_t i = 0; i < std::min(ranks.size(), kMostNamed); ++i)
      names.push_back(absl::StrCat(hosts_[ranks[i]], " rank ", ranks[i]));
    if (ranks.size() > kMostNamed) names.push_back(absl::StrCat(ranks.size() - kMostNamed, " more"));
    return absl::StrCat("[", absl::StrJoin(names, ", "), "] ");
  }

  Communicator& group_;
  std::vector<std::string> hosts_;
  Diagnosis diagnosis_ = {"", true};
};

}  // namespace

absl::StatusOr<Diagnosis> Diagnose(const World& world, const DoctorOptions& options) {
  const Host host = Host::Real();
  ASSIGN_OR_RETURN(const std::unique_ptr<Communicator> group, Connect(world, std::chrono::seconds(options.timeout_s)));
  Report report(*group);
  report.Add({"ranks", kOk,
              absl::StrCat(world.size, " on ", report.nodes(), report.nodes() == 1 ? " host" : " hosts",
                           world.launcher.empty() ? "" : ", from " + world.launcher)});
  report.Add(CheckDriver(host));
  absl::StatusOr<DeviceChoice> choice = ChooseDevice(TrainConfig::auto_, world.local_rank, host);
  if (choice.ok() && !choice->gpu && options.require_gpus)
    choice = BadInput("--require_gpus is given, but training would use ", choice->description, ".");
  bool devices_work = report.Add(choice.ok() ? CheckDevice(*choice) : Failed("GPUs", choice.status()));
  if (const absl::Status differ = devices_work ? CheckDevicesDiffer(*group, *choice) : absl::OkStatus(); !differ.ok()) {
    devices_work = report.Add(Failed("GPUs", differ));
  }
  if (devices_work && choice->gpu) report.Add(CheckFusedKernels(*choice));
  report.Add({"NCCL", kOk,
              NcclVersion().empty() ? "none: this build uses Gloo" : NcclVersion() + ", with CUDA " + CudaVersion()});

  const Needs needs = {options.require_gpus || (choice.ok() && choice->gpu), world.local_size < world.size,
                       options.require_efa};
  Efa efa = FindEfa(host);
  LoadEfa(efa, host, options.require_efa);
  report.Add(CheckFabric(host, efa, needs));
  report.Add(CheckLockedMemory(host, needs));
  report.Add(
      CheckSharedMemory(FreeBytes("/dev/shm") >> 26 << 26, needs));  // Rounded, so that equal nodes share a line.
  report.Add(CheckOutputFolder(*group, options.output_dir));
  try {
    report.Add(CheckAllReduce(*group, devices_work ? choice->device : at::kCPU, options.all_reduce_bytes));
  } catch (const c10::Error& error) {
    // The ranks can no longer report together.
    return Diagnosis{absl::StrCat(report.diagnosis().report, "FAILED   all-reduce     ", error.what_without_backtrace(),
                                  " Run it again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME.\n"),
                     false};
  }
  group->Close();
  return report.diagnosis();
}

}  // namespace dalle2
