#include "dalle2/distributed/job.h"

#include <omp.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/distributed/comm/c10d_group.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/distributed/kernel_choice.h"
#include "dalle2/distributed/platform/cores.h"
#include "dalle2/distributed/platform/driver.h"
#include "dalle2/distributed/platform/efa.h"
#include "dalle2/distributed/platform/host_memory.h"
#include "dalle2/faults/fault_record.h"

namespace dalle2 {
namespace {

absl::StatusOr<at::ScalarType> ChoosePrecision(TrainConfig::Precision wanted, const std::optional<Gpu>& gpu) {
  const bool lacks_bf16 = gpu && gpu->capability < 80;
  if (wanted == TrainConfig::bf16 && lacks_bf16) {
    return BadInput("train.precision is bf16, which ", gpu->name, " lacks. Set it to fp16.");
  }
  if (wanted == TrainConfig::fp32 || (wanted == TrainConfig::amp && !gpu)) return at::kFloat;
  return wanted == TrainConfig::fp16 || lacks_bf16 ? at::kHalf : at::kBFloat16;
}

void SetUpGpuLibraries(const TrainConfig& train) {
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(train.tf32());
  context.setAllowTF32CuDNN(train.tf32());
  // Autotuning picks other kernels from one start to the next.
  context.setBenchmarkCuDNN(!train.deterministic());
  context.setDeterministicCuDNN(train.deterministic());
  context.setDeterministicAlgorithms(train.deterministic(), /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
}

// Ranks that may run on the same CPUs of one node divide them. So a launcher's own binding is kept, and one that does
// not bind is made up for. Returns the cores that this rank can keep busy.
int TakeCores(Communicator& group, const Host& host, const DeviceChoice& choice, const World& world, int threads) {
  const Cpus candidates = CandidateCpus(host, choice.gpu ? choice.gpu->pci_address : "");
  const std::vector<std::string> all = group.AllGather(absl::StrCat(HostName(), " ", absl::StrJoin(candidates, ",")));
  const auto index = static_cast<int>(std::count(all.begin(), all.begin() + group.rank(), all[group.rank()]));
  const auto sharers = static_cast<int>(std::ranges::count(all, all[group.rank()]));
  const Cpus share = ShareOf(host, candidates, index, sharers);
  const int cores = sharers > 1 && share == candidates ? 1 : UsableCores(host, share, world.local_size);
  if (threads == 0 && !absl::SimpleAtoi(Lookup(host.environment, "OMP_NUM_THREADS"), &threads)) threads = 0;
  if (threads < 1) threads = cores;

  at::set_num_threads(threads);
  // OpenMP's threads would otherwise spin for 200 ms after each kernel, on cores that the loader and Gloo need.
  if (!host.environment.contains("KMP_BLOCKTIME")) kmp_set_blocktime(threads <= cores ? 1 : 0);
  at::parallel_for(0, threads, 1, [](int64_t, int64_t) {});  // Starts them, for they do not inherit a binding.
  // A lone rank keeps the whole machine, and so does one that was told to use more than its share.
  if (world.size > 1 && threads <= std::ssize(share)) BindTo(share);
  return cores;
}

absl::Status PrepareFabric(const Host& host, const World& world, const DeviceChoice& choice, bool require_efa) {
  if (require_efa && !choice.gpu) {
    return BadInput("parallel.require_efa is true, but only NCCL can use EFA, and this job runs on ",
                    choice.description, ".");
  }
  if (!choice.gpu || (world.local_size == world.size && !require_efa)) return absl::OkStatus();
  Efa efa = FindEfa(host);
  LoadEfa(efa, host, require_efa);
  if (efa.devices == 0) {
    return require_efa ? BadInput("parallel.require_efa is true, and ", HostName(), " has no EFA device.")
                       : absl::OkStatus();
  }
  if (world.rank == 0) {
    for (const std::string& line : OutdatedSettings(host.environment)) LOG(WARNING) << line;
  }
  if (efa.Fault().empty()) {
    LOG(INFO) << "NCCL is set to use EFA, through " << efa.plugin.string() << ".";
    return absl::OkStatus();
  }
  const std::string text = absl::StrCat(HostName(), " has EFA, but ", efa.Fault());
  if (require_efa) return BadInput(text);
  if (world.local_rank == 0) LOG(WARNING) << text << " parallel.require_efa=true makes this an error.";
  return absl::OkStatus();
}

// Tells the fault record which start this is, and where each rank runs.
void ShareStartAndPlaces(Communicator& group, const World& world, const DeviceChoice& choice,
                         const Environment& environment) {
  const std::string start = environment.contains(kStartVariable) ? Lookup(environment, kStartVariable) : NewStartId();
  std::string node = Lookup(environment, "DALLE2_NODE_NAME");
  if (node.empty()) node = Lookup(environment, "SLURMD_NODENAME");
  if (node.empty()) node = HostName();
  const std::vector<std::string> own = {start, HostName(), node, absl::StrCat(world.local_rank),
                                        choice.gpu ? choice.gpu->uuid : ""};
  const std::string separator(1, '\0');  // No variable can hold it.
  std::string first_start;
  std::vector<RankPlace> places;
  for (const std::string& bytes : group.AllGather(absl::StrJoin(own, separator))) {
    const std::vector<std::string> fields = absl::StrSplit(bytes, separator);
    if (places.empty()) first_start = fields[0];
    places.push_back({static_cast<int>(places.size()), fields[1], fields[2], std::stoi(fields[3]), fields[4]});
  }
  SetFaultStart(first_start, std::move(places));
}

}  // namespace

absl::StatusOr<DeviceChoice> ChooseDevice(TrainConfig::Device wanted, int local_rank, const Host& host) {
  if (wanted == TrainConfig::cpu) return DeviceChoice{.description = "the CPU"};
  const CudaBuild build = CudaBuild::Of(CudaVersion());
  if (build.major != 0) {
    ASSIGN_OR_RETURN(const Driver driver, ChooseDriver(build, host));
    RETURN_IF_ERROR(LoadDriver(driver, host));
    const absl::StatusOr<std::vector<Gpu>> gpus = ListGpus();
    if (!gpus.ok()) return ExplainDriverError(build, driver, gpus.status());
    if (!gpus->empty()) {
      // With --gpus-per-task each rank sees only its own, as number 0.
      const int index = local_rank % static_cast<int>(gpus->size());
      const Gpu& gpu = (*gpus)[index];
      RETURN_IF_ERROR(CheckGpuIsSupported(build, gpu.name, gpu.capability));
      return DeviceChoice{UseGpu(index), gpu, absl::StrCat(gpu.name, " (", driver.Describe(), ")")};
    }
  }
  ASSIGN_OR_RETURN(const std::string reason, WhyNoGpu(wanted, build, host));
  return DeviceChoice{.description = "the CPU, as " + reason};
}

absl::Status CheckDevicesDiffer(Communicator& group, const DeviceChoice& choice) {
  const std::vector<std::string> all = group.AllGather(choice.gpu ? choice.gpu->uuid : "");
  const auto first = std::ranges::find(all, all[group.rank()]) - all.begin();
  absl::Status status;
  if (!choice.gpu && !std::ranges::all_of(all, &std::string::empty)) {
    status =
        BadInput(HostName(), " would use ", choice.description, ", and other ranks have GPUs. Leave that node out.");
  } else if (choice.gpu && first != group.rank()) {
    status = BadInput("this rank and rank ", first, " have the same GPU on ", HostName(), ", where this rank sees ",
                      ListGpus().value_or(std::vector<Gpu>()).size(), " in all. Start one rank for each GPU.");
  }
  return AllReduceStatus(group, status);
}

absl::StatusOr<Job> JoinJob(const World& world, const Config& config) {
  ASSIGN_OR_RETURN(Meeting meeting, MeetRanks(world, config));
  return JoinJob(std::move(meeting), config);
}

absl::StatusOr<Meeting> MeetRanks(World world, const Config& config) {
  SetLoggingRank(world.rank, world.size);
  SetUpHostMemory(config.parallel());
  const Host host = Host::Real();
  LOG_IF(WARNING, world.size > 1 && world.rank == 0 && world.launcher.starts_with("srun") &&
                      host.environment.contains("SLURM_PTY_PORT"))
      << "waiting for " << world.size << " ranks, as srun says. In the shell of `srun --pty`, no others will come. "
      << "There, use `env -u SLURM_PROCID dalle2 ...`, with --nproc for several ranks.";
  const std::chrono::seconds timeout(config.parallel().timeout_s());
  ASSIGN_OR_RETURN(std::unique_ptr<Communicator> group, Connect(world, timeout));
  const absl::StatusOr<DeviceChoice> choice = ChooseDevice(config.train().device(), world.local_rank, host);
  RETURN_IF_ERROR(AllReduceStatus(*group, choice.status()));
  RETURN_IF_ERROR(CheckDevicesDiffer(*group, *choice));
  ShareStartAndPlaces(*group, world, *choice, host.environment);
  return Meeting{std::move(world), std::move(group), *choice};
}

absl::StatusOr<Job> JoinJob(Meeting meeting, const Config& config) {
  const World& world = meeting.world;
  const DeviceChoice& choice = meeting.choice;
  const Host host = Host::Real();
  Job job = {.group = std::move(meeting.group)};
  const absl::StatusOr<at::ScalarType> precision = ChoosePrecision(config.train().precision(), choice.gpu);
  RETURN_IF_ERROR(AllReduceStatus(*job.group, precision.status()));
  const char* precision_name = *precision == at::kFloat ? "fp32" : *precision == at::kHalf ? "fp16" : "bf16";
  // Only fp16 scales its loss, so a mix of precisions would add up gradients of different scales.
  const std::string first_precision = job.group->AllGather(precision_name)[0];
  absl::Status same_precision;
  if (first_precision != precision_name) {
    same_precision = BadInput("it would compute in ", precision_name, ", and rank 0 in ", first_precision,
                              ". Give all ranks one train.precision. With GPUs of several kinds, it cannot be amp.");
  }
  RETURN_IF_ERROR(AllReduceStatus(*job.group, same_precision));
  RETURN_IF_ERROR(AllReduceStatus(*job.group, PrepareFabric(host, world, choice, config.parallel().require_efa())));
  const int cores = TakeCores(*job.group, host, choice, world, config.train().threads());

  if (choice.gpu) SetUpGpuLibraries(config.train());
  job.device = choice.device;
  job.on_null_gpu = choice.gpu && choice.gpu->name.starts_with("Null GPU");
  job.precision = *precision;
  job.data_threads = config.data().has_threads() ? config.data().threads() : std::min(cores, 16);
  LOG(INFO) << "Running on " << choice.description << ": "
            << (world.size == 1 ? "1 rank" : absl::StrCat(world.size, " ranks from ", world.launcher)) << ", "
            << at::get_num_threads() << (at::get_num_threads() == 1 ? " thread" : " threads")
            << (world.size == 1 ? ", " : " each, ") << precision_name << ".";
  job.kernel_warnings = ChooseKernels(*job.group, config.train().kernels(), job.device, job.precision);
  for (const std::string& warning : job.kernel_warnings) LOG_IF(WARNING, world.rank == 0) << warning;
  return job;
}

}  // namespace dalle2
