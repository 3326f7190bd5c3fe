// Launchers, drivers, EFA and cores: decisions as tables, over fake variables and fake /proc and /sys trees.

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/distributed/comm/world.h"
#include "dalle2/distributed/platform/cores.h"
#include "dalle2/distributed/platform/driver.h"
#include "dalle2/distributed/platform/efa.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Files = std::map<std::string, std::string>;

// From "A=1 B=2".
Environment Variables(std::string_view text) {
  Environment variables;
  for (const std::string_view entry : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    variables.insert(std::pair<std::string, std::string>(absl::StrSplit(entry, '=')));
  }
  return variables;
}

Host FakeHost(const Files& files, std::string_view variables = "") {
  Host host = {NewFolder(), "/opt/dalle2", Variables(variables)};
  for (const auto& [name, contents] : files) Put(host.At(name), contents);
  return host;
}

template <typename T, typename Describe>
std::string Outcome(const absl::StatusOr<T>& result, Describe describe) {
  return result.ok() ? describe(*result) : absl::StrCat("refused: ", result.status().message());
}

TEST(WorldTest, EachLauncherGivesItsRanks) {
  const std::string srun =
      "SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 "
      "SLURM_STEP_TASKS_PER_NODE=4(x2),3 "
      "SLURM_STEP_NODELIST=jwb[0012-0013,0099] SLURM_JOB_NODELIST=jwb[0001,0012-0013,0099] ";
  const std::string ompi =
      "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 ";
  const std::vector<std::pair<std::string, std::string>> table = {
      {"", ": 0 of 1, locally 0 of 1, at 127.0.0.1"},
      {"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=n[1-2] WORLD_SIZE=8", ": 0 of 1"},
      {"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=4294967290", ": 0 of 1"},
      {srun, "srun: 9 of 11, locally 1 of 3, at jwb0012"},
      {srun + "DALLE2_MASTER_SUFFIX=i", "at jwb0012i"},
      {srun + "MASTER_ADDR=10.0.0.5 DALLE2_MASTER_SUFFIX=i", "at 10.0.0.5"},
      {srun + "PMI_RANK=9 PMI_SIZE=11", "srun: 9 of 11"},
      {srun + "DALLE2_NPROC=4 DALLE2_NPROC_INDEX=3", "srun and --nproc: 39 of 44, locally 7 of 12"},
      {srun + "RANK=5 WORLD_SIZE=16 LOCAL_RANK=5 LOCAL_WORLD_SIZE=8 MASTER_ADDR=a",
       "torchrun: 5 of 16, locally 5 of 8, at a"},
      {srun + ompi, "Open MPI: 3 of 4, locally 1 of 2, at jwb0001"},
      {ompi, "refused: Open MPI started ranks on several nodes, and MASTER_ADDR is not set"},
      {"PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", "MPICH: 1 of 2, locally 1 of 2, at 127.0.0.1"},
      {"RANK=2 WORLD_SIZE=2", "refused: the environment variable RANK is '2'"},
      {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=http", "refused: the environment variable MASTER_PORT"},
  };
  for (const auto& [variables, expected] : table) {
    const auto describe = [](const World& w) {
      return absl::StrCat(w.launcher, ": ", w.rank, " of ", w.size, ", locally ", w.local_rank, " of ", w.local_size,
                          ", at ", w.master_host);
    };
    EXPECT_THAT(Outcome(WorldFromEnvironment(Variables(variables)), describe), HasSubstr(expected)) << variables;
  }
  EXPECT_NE(WorldFromEnvironment(Variables(srun + "SLURM_JOB_ID=1"))->master_port,
            WorldFromEnvironment(Variables(srun + "SLURM_JOB_ID=2"))->master_port);
  EXPECT_NE(WorldFromEnvironment(Variables(srun + "SLURM_JOB_ID=1"))->master_port,
            WorldFromEnvironment(Variables(srun + "SLURM_JOB_ID=1 SLURM_RESTART_COUNT=1"))->master_port);
}

TEST(WorldTest, ExpandsNodeListsAsScontrolDoes) {
  EXPECT_THAT(ExpandNodeList("n[01-03,07],m5").value(), ElementsAre("n01", "n02", "n03", "n07", "m5"));
  EXPECT_THAT(ExpandNodeList("gpu-st-p4d-24xlarge-[9-10]").value(),
              ElementsAre("gpu-st-p4d-24xlarge-9", "gpu-st-p4d-24xlarge-10"));
  EXPECT_THAT(ExpandNodeList("r[1-2]n[5,7]").value(), ElementsAre("r1n5", "r1n7", "r2n5", "r2n7"));
  for (const char* bad : {"", "n[1-", "n[3-1]", "n[a]"})
    EXPECT_THAT(ExpandNodeList(bad), IsBadInput("Set MASTER_ADDR")) << bad;
}

CudaBuild Image() { return CudaBuild::Of("12.9"); }
CudaBuild Wheel() { return CudaBuild::Of("13.0"); }

Files GpuNode(const std::string& driver, const std::string& model, bool compat) {
  Files files = {{"/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  " + driver +
                                                     "  Release Build\nGCC version:  gcc version 11.4.0\n"},
                 {"/proc/driver/nvidia/gpus/0000:10:1c.0/information", "Model: \t\t " + model + "\nIRQ: \t\t 42\n"}};
  if (compat) files["/opt/dalle2/cuda-compat/libcuda.so.1"] = "";
  return files;
}

TEST(DriverTest, ChoosesTheHostsCompatOrARefusal) {
  const std::string a100 = "NVIDIA A100-SXM4-40GB";
  const std::vector<std::tuple<Files, std::string, std::string>> table = {
      {{}, "", "no NVIDIA driver."},
      {GpuNode("525.60.13", a100, true), "", "driver 525.60.13."},
      {GpuNode("590.48.01", a100, true), "", "driver 590.48.01."},
      {GpuNode("535.183.01", "NVIDIA GeForce RTX 4090", true), "", "driver 535.183.01."},
      {GpuNode("470.57.02", "Tesla V100-SXM2-16GB", true), "", "driver 470.57.02 through cuda-compat."},
      {GpuNode("470.57.02", a100, false), "",
       "driver 470.57.02, and CUDA 12 needs 525 or later. cuda-compat comes with"},
      {GpuNode("470.57.02", "NVIDIA GeForce RTX 3090", true), "",
       "needs 525 or later. cuda-compat works on data-centre GPUs only"},
      {GpuNode("450.80.02", a100, true), "", "refused: this node has NVIDIA driver 450.80.02, and CUDA 12 needs 525"},
      {GpuNode("535.183.01", a100, true), "DALLE2_DRIVER=compat", "driver 535.183.01 through cuda-compat."},
      {GpuNode("580.65.06", a100, true), "DALLE2_DRIVER=compat",
       "refused: DALLE2_DRIVER is compat on driver 580.65.06"},
      {GpuNode("470.57.02", a100, true), "DALLE2_DRIVER=host", "driver 470.57.02."},
      {{}, "DALLE2_DRIVER=new", "refused: DALLE2_DRIVER is 'new'"},
  };
  for (const auto& [files, variables, expected] : table) {
    EXPECT_THAT(
        Outcome(ChooseDriver(Image(), FakeHost(files, variables)), [](const Driver& d) { return d.Describe() + "."; }),
        HasSubstr(expected));
  }
  EXPECT_THAT(ExplainDriverError(Image(), {Driver::Kind::kCompat, "510.47"}, BadInput("error 803.")),
              IsBadInput("driver 510.47, which cuda-compat does not support. Ask for driver 525"));
}

TEST(DriverTest, TheWheelNeedsDriver580AndHasNoCompat) {
  const Files old_node = GpuNode("535.183.01", "NVIDIA A100", true);
  const Driver driver = ChooseDriver(Wheel(), FakeHost(old_node)).value();
  EXPECT_EQ(driver.Describe(), "driver 535.183.01") << "the site may have a cuda-compat of its own";
  EXPECT_THAT(ExplainDriverError(Wheel(), driver, BadInput("error 35.")),
              IsBadInput("CUDA 13 needs 580 or later. Ask for a newer driver, or use dalle2's CUDA image or tarball"));
  EXPECT_THAT(ExplainDriverError(Wheel(), {Driver::Kind::kHost, "580.65.06"}, BadInput("error 999.")),
              IsBadInput("Check that nvidia-smi works"));
  EXPECT_THAT(ChooseDriver(Wheel(), FakeHost(old_node, "DALLE2_DRIVER=compat")),
              IsBadInput("cuda-compat comes with the CUDA image and tarball only"));
  const Files bare_card = {{"/sys/bus/pci/devices/0:1/vendor", "0x10de"}, {"/sys/bus/pci/devices/0:1/class", "0x0302"}};
  EXPECT_THAT(WhyNoGpu(TrainConfig::auto_, Wheel(), FakeHost(bare_card)).value(), HasSubstr("CUDA 13 needs 580"));
}

TEST(DriverTest, WarnsOfDriversThatNvidiaDoesNotSupport) {
  using enum Driver::Kind;
  const std::vector<std::tuple<CudaBuild, Driver, std::string>> table = {
      {Image(), {kAbsent, ""}, "ask for 525 or later"},
      {Wheel(), {kAbsent, ""}, "ask for 580 or later"},
      {Image(), {kHost, "525.60.13"}, ""},
      {Wheel(), {kHost, "580.65.06"}, ""},
      {Wheel(), {kHost, "575.57.08"}, "CUDA 13 needs 580 or later, unless the site supplies a cuda-compat"},
      {Image(), {kCompat, "535.183.01"}, ""},
      {Image(), {kCompat, "470.57.02"}, "for drivers 535, 550, 560, 565, 570 only. Ask for driver 525 or later."},
      {Image(), {kCompat, "545.23.08"}, "only. Unset DALLE2_DRIVER."},
  };
  for (const auto& [build, driver, expected] : table) {
    const std::string warning = DriverWarning(build, driver);
    EXPECT_EQ(warning.empty(), expected.empty()) << driver.Describe();
    EXPECT_THAT(warning, HasSubstr(expected));
  }
}

TEST(DriverTest, OnlyTheImageHasCodeForTheV100) {
  EXPECT_TRUE(CheckGpuIsSupported(Image(), "Tesla V100", 70).ok());
  EXPECT_TRUE(CheckGpuIsSupported(Wheel(), "Tesla T4", 75).ok());
  EXPECT_THAT(CheckGpuIsSupported(Wheel(), "Tesla V100", 70), IsBadInput("Use dalle2's CUDA image or tarball"));
  for (const CudaBuild& build : {Image(), Wheel()}) {
    EXPECT_THAT(CheckGpuIsSupported(build, "Tesla P100", 60), IsBadInput("the oldest GPU that dalle2 supports"));
  }
}

TEST(DriverTest, TheCpuIsNeverASilentStandIn) {
  const Files gpus = GpuNode("535.183.01", "NVIDIA A100", false);
  const Files bare_card = {{"/sys/bus/pci/devices/0:1/vendor", "0x10de\n"},
                           {"/sys/bus/pci/devices/0:1/class", "0x030200\n"}};
  const std::vector<std::tuple<TrainConfig::Device, bool, Files, std::string, std::string>> table = {
      {TrainConfig::auto_, true, {}, "", "cpu: no GPU was found"},
      {TrainConfig::auto_, false, gpus, "", "cpu: this build has no CUDA"},
      {TrainConfig::auto_, true, bare_card, "", "cpu: this node's GPU has no NVIDIA driver"},
      {TrainConfig::auto_, true, gpus, "CUDA_VISIBLE_DEVICES=", "cpu: CUDA_VISIBLE_DEVICES hides"},
      {TrainConfig::auto_, true, gpus, "",
       "refused: this node has NVIDIA driver 535.183.01, but no GPU is visible. Pass --nv"},
      {TrainConfig::auto_, false, gpus, "SLURM_STEP_GPUS=0",
       "refused: Slurm gave this job GPUs, but this build has no CUDA"},
      {TrainConfig::auto_, true, {}, "SLURM_GPUS_ON_NODE=0", "cpu: no GPU was found"},
      {TrainConfig::cuda, true, {}, "", "refused: train.device is cuda, but no GPU was found"},
  };
  for (const auto& [wanted, cuda, files, variables, expected] : table) {
    EXPECT_THAT(Outcome(WhyNoGpu(wanted, cuda ? Image() : CudaBuild::Of(""), FakeHost(files, variables)),
                        [](const std::string& why) { return "cpu: " + why; }),
                HasSubstr(expected));
  }
}

constexpr const char* kPlugin = "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu/libnccl-net-ofi.so";
constexpr const char* kLibfabric = "/opt/amazon/efa/lib64/libfabric.so.1";

// A sound p4d node, with `changes`. A change to "" removes the file.
Files P4d(const Files& changes = {}) {
  Files files = {{"/sys/class/infiniband/rdmap16s27/device/vendor", "0x1d0f\n"},
                 {"/sys/bus/pci/devices/0000:10:1b.0/vendor", "0x1d0f\n"},
                 {"/sys/bus/pci/devices/0000:10:1b.0/device", "0xefa0\n"},
                 {"/dev/infiniband/uverbs0", "x"},
                 {"/proc/self/limits", "Max locked memory         unlimited            unlimited            bytes\n"},
                 {kPlugin, "x"},
                 {kLibfabric, "x"}};
  for (const auto& [name, contents] : changes) files[name] = contents;
  std::erase_if(files, [](const auto& file) { return file.second.empty(); });
  return files;
}

TEST(EfaTest, NamesWhatWouldSendNcclToTcp) {
  const std::vector<std::tuple<Files, std::string, std::string>> table = {
      {P4d(), "FI_PROVIDER=efa NCCL_NET_PLUGIN=ofi", ""},
      {P4d({{kPlugin, ""}, {"/opt/aws-ofi-nccl/lib/libnccl-net.so", "x"}}), "", ""},
      {P4d({{kPlugin, ""}, {"/opt/dalle2/efa/lib/libnccl-net.so", "x"}}), "", ""},
      {P4d({{kPlugin, ""}, {"/apps/ofi/lib/libnccl-net.so", "x"}}), "DALLE2_EFA_DIR=/apps/ofi", ""},
      {P4d({{kLibfabric, ""}, {"/apps/lib/libfabric.so.1", "x"}}), "LD_LIBRARY_PATH=/none:/apps/lib", ""},
      {P4d({{kPlugin, ""}}), "", "the aws-ofi-nccl plugin is missing"},
      {P4d({{kLibfabric, ""}}), "", "libfabric is missing"},
      {P4d({{"/dev/infiniband/uverbs0", ""}}), "", "/dev/infiniband is missing"},
      {P4d({{"/sys/class/infiniband/rdmap16s27/device/vendor", ""}}), "", "the efa kernel module is not loaded"},
      {P4d({{"/proc/self/limits", "Max locked memory         65536   65536   bytes\n"}}), "", "limited to 64 KiB"},
      {P4d(), "NCCL_NET=Socket", "NCCL_NET is Socket"},
      {P4d(), "NCCL_NET_PLUGIN=none", "NCCL_NET_PLUGIN is none"},
      {P4d(), "FI_PROVIDER=tcp", "FI_PROVIDER is tcp"},
      {P4d(), "FI_PROVIDER=^efa", "FI_PROVIDER is ^efa"},
  };
  for (const auto& [files, variables, expected] : table) {
    const Efa efa = FindEfa(FakeHost(files, variables));
    EXPECT_EQ(efa.devices, 1);
    EXPECT_EQ(efa.obstacles.size(), expected.empty() ? 0 : 1) << variables << expected;
    EXPECT_THAT(absl::StrJoin(efa.obstacles, " "), HasSubstr(expected));
  }
  const Efa infiniband = FindEfa(FakeHost({{"/sys/class/infiniband/mlx5_0/device/vendor", "0x15b3\n"}}));
  EXPECT_EQ(infiniband.devices, 0);
  EXPECT_THAT(infiniband.obstacles, IsEmpty());
}

TEST(EfaTest, LoadsThePluginAndTakesItsName) {
  const std::string library = Contents("dalle2/distributed/platform/libfake_efa.so");
  const auto obstacles = [](const Files& files) {
    const Host host = FakeHost(P4d(files));
    Efa efa = FindEfa(host);
    LoadEfa(efa, host, /*require=*/true);
    return absl::StrJoin(efa.obstacles, " ");
  };
  EXPECT_THAT(obstacles({}), HasSubstr("libfabric.so.1: file too short"));
  setenv("FAKE_LIBFABRIC_MINOR", "21", 1);
  EXPECT_THAT(obstacles({{kLibfabric, library}, {kPlugin, library}}), HasSubstr("is version 1.21, and 1.22 is needed"));
  setenv("FAKE_LIBFABRIC_MINOR", "22", 1);
  EXPECT_EQ(obstacles({{kLibfabric, library}, {kPlugin, library}}), "");
  EXPECT_THAT(Lookup(CurrentEnvironment(), "NCCL_NET_PLUGIN"), testing::EndsWith(kPlugin));
  EXPECT_EQ(Lookup(CurrentEnvironment(), "NCCL_NET"), "Fake Libfabric");
}

constexpr const char* kInstanceType = "/sys/devices/virtual/dmi/id/product_name";

TEST(EfaTest, AMovedPluginKeepsItsTopologyFile) {
  const std::string library = Contents("dalle2/distributed/platform/libfake_efa.so");
  const std::string topology = "/opt/dalle2/efa/ofi-nccl/share/aws-ofi-nccl/xml/p4d-24xl-topo.xml";
  const Host host = FakeHost(P4d({{kInstanceType, "p4d.24xlarge\n"},
                                  {kPlugin, ""},
                                  {kLibfabric, library},
                                  {"/opt/dalle2/efa/ofi-nccl/lib/x86_64-linux-gnu/libnccl-net-ofi.so", library},
                                  {topology, "<system/>"}}));
  setenv("FAKE_LIBFABRIC_MINOR", "22", 1);
  unsetenv("NCCL_TOPO_FILE");
  Efa efa = FindEfa(host);
  LoadEfa(efa, host, /*require=*/true);
  EXPECT_THAT(efa.obstacles, IsEmpty());
  EXPECT_EQ(Lookup(CurrentEnvironment(), "NCCL_TOPO_FILE"), host.At(topology));
}

TEST(EfaTest, FindsEachInstancesTopologyFileOrSaysThatItIsMissing) {
  const std::string xml = "/opt/amazon/ofi-nccl/share/aws-ofi-nccl/xml/";
  const std::string p4d = xml + "p4d-24xl-topo.xml";
  const auto instance = [&](const std::string& type, Files files) {
    files[kInstanceType] = type + "\n";
    return P4d(files);
  };
  // The last two are the file that is found and the fault.
  const std::vector<std::tuple<Files, std::string, std::string, std::string>> table = {
      {instance("p4d.24xlarge", {{p4d, "x"}}), "", p4d, ""},
      {instance("p4de.24xlarge", {{xml + "p4de-24xl-topo.xml", "x"}}), "", xml + "p4de-24xl-topo.xml", ""},
      {instance("g5.48xlarge", {{xml + "g5.48xl-topo.xml", "x"}}), "", xml + "g5.48xl-topo.xml", ""},
      {instance("p5.48xlarge", {}), "", "", ""},
      {instance("other", {{p4d, "x"}}), "OFI_NCCL_FORCE_PRODUCT_NAME=p4d.24xlarge", p4d, ""},
      {instance("p4d.24xlarge", {{"/apps/libnccl-net.so", "x"}, {p4d, "x"}}), "DALLE2_EFA_DIR=/apps", p4d, ""},
      {instance("p4d.24xlarge", {{"/own.xml", "x"}, {p4d, "x"}}), "NCCL_TOPO_FILE=/own.xml", "", ""},
      {instance("p4d.24xlarge", {{p4d, "x"}}), "NCCL_TOPO_FILE=/own.xml", "", "'/own.xml', which does not exist"},
      {instance("p4de.24xlarge", {{p4d, "x"}}), "", "", "lacks its topology file share/aws-ofi-nccl/xml/p4de-24xl"},
  };
  for (const auto& [files, variables, topology, fault] : table) {
    const Efa efa = FindEfa(FakeHost(files, variables));
    EXPECT_EQ(efa.topology, topology) << variables;
    EXPECT_EQ(efa.Fault().empty(), fault.empty()) << efa.Fault();
    EXPECT_THAT(efa.Fault(), HasSubstr(fault));
  }

  const std::string linked = "/apps/ofi/share/aws-ofi-nccl/xml/p4d-24xl-topo.xml";
  const Host host = FakeHost(instance("p4d.24xlarge", {{kPlugin, ""}, {"/apps/ofi/lib/net.so", "x"}, {linked, "x"}}));
  std::filesystem::create_symlink("../../apps/ofi/lib/net.so", host.At("/opt/amazon/libnccl-net.so"));
  EXPECT_EQ(FindEfa(host).topology, linked);
}

TEST(EfaTest, WarnsOfOldSettings) {
  EXPECT_THAT(OutdatedSettings(Variables("NCCL_PROTO=simple NCCL_TREE_THRESHOLD=0 FI_EFA_FORK_SAFE=1 NCCL_DEBUG=INFO")),
              ElementsAre(HasSubstr("NCCL_PROTO=simple turns off"), HasSubstr("NCCL_TREE_THRESHOLD=0"),
                          HasSubstr("FI_EFA_FORK_SAFE")));
}

TEST(CoresTest, RanksGetWholeCoresNextToTheirGpu) {
  // Two sockets of four cores. CPU n + 8 is the second thread of core n.
  Files files = {{"/proc/self/status", "Name:\tx\nCpus_allowed_list:\t0-15\n"},
                 {"/sys/bus/pci/devices/0000:90:1c.0/local_cpulist", "4-7,12-15\n"}};
  for (int cpu = 0; cpu < 16; ++cpu) {
    files[absl::StrCat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")] =
        absl::StrCat(cpu % 8, ",", cpu % 8 + 8);
  }
  const Host host = FakeHost(files);
  EXPECT_THAT(ShareOf(host, CandidateCpus(host, "0000:90:1c.0"), 1, 2), ElementsAre(6, 7, 14, 15));
  EXPECT_THAT(ShareOf(host, CandidateCpus(host, ""), 1, 3), ElementsAre(2, 3, 10, 11));
  EXPECT_EQ(UsableCores(host, CandidateCpus(host, ""), 1), 8);
  Put(host.At("/sys/fs/cgroup/cpu.max"), "400000 100000\n");
  EXPECT_EQ(UsableCores(host, CandidateCpus(host, ""), 2), 2);
  Put(host.At("/proc/self/status"), "Cpus_allowed_list:\t0-1\n");
  EXPECT_THAT(CandidateCpus(host, "0000:90:1c.0"), ElementsAre(0, 1)) << "the launcher's binding stands";
}

}  // namespace
}  // namespace dalle2
