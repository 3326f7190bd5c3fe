#include <csignal>

#include "absl/strings/str_split.h"
#include "dalle2/cluster/node_checks.h"
#include "dalle2/cluster/slurm_script.h"
#include "dalle2/config/fields.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/process.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;

constexpr const char* kAwkward = R"(a b'c"d$(touch ran)`touch ran`;*,e:%j#)";

// Runs the script under bash, with stand-ins for Slurm's commands that write down how they were called.
class ScriptTest : public testing::Test {
 protected:
  ScriptTest() {
    Tool("srun", R"sh(printf '%s\0' "$@" "$NOTE" > "$ROOT/srun"; trap 'exit 75' USR1; touch "$ROOT/running"
                      while [[ -z $STATUS ]]; do sleep 0.01; done; exit "$STATUS")sh");
    Tool("squeue", "echo $STATE");
    Tool("scontrol", R"(echo "scontrol $*" >> "$ROOT/calls"; exit $REFUSES)");
    Tool("sbatch", R"(echo "sbatch $*" >> "$ROOT/calls")");
    Put(job.working_folder / "file", "");
    Put(root / "calls", "");
  }

  void Tool(const std::string& name, const std::string& code) const {
    Put(root / "bin" / name, "#!/bin/bash\n" + code + "\n");
    std::filesystem::permissions(root / "bin" / name, std::filesystem::perms::owner_all);
  }

  std::unique_ptr<Process> Start(Environment variables) const {
    Put(script, SlurmScript(site, job).value());
    variables.insert(
        {{"ROOT", root}, {"PATH", (root / "bin:/usr/bin:/bin").string()}, {"SLURM_JOB_ID", "7"}, {"STATE", "RUNNING"}});
    return std::make_unique<Process>(Arguments{"bash", script}, variables);
  }

  const Path root = NewFolder();
  const Path script = root / "job.sbatch";
  Site site;
  SlurmJob job = {
      .name = "run", .working_folder = root / kAwkward, .output_dir = root / kAwkward, .program = {"train"}};
};

TEST_F(ScriptTest, UsersTextStaysText) {
  job.image = job.working_folder / "image.sif";
  job.folders = {job.working_folder, job.working_folder / "inside"};
  job.arguments = {absl::StrCat("data.url=", kAwkward, "\\\nsecond line")};
  site.add_environment(absl::StrCat("NOTE=", kAwkward));
  ASSERT_EQ(Start({{"STATUS", "0"}})->Wait().status, 0);
  const Arguments words = absl::StrSplit(Contents(root / "srun"), '\0');
  EXPECT_THAT(words, IsSupersetOf(Arguments{job.image, job.arguments[0], kAwkward}));
  EXPECT_EQ(std::ranges::count(words, "--mount"), 1);
  EXPECT_FALSE(Exists(job.working_folder / "ran"));
  EXPECT_THAT(Contents(script), HasSubstr(R"(/a b'c\"d$(touch ran)`touch ran`;*,e:%%j#/slurm-%j.out")"));
  site.set_partition("a\nrm -r ~");
  EXPECT_THAT(SlurmScript(site, job), IsBadInput("line break"));
}

TEST_F(ScriptTest, TheSignalIsPassedOnAndTheJobRequeued) {
  const std::unique_ptr<Process> shell = Start({});
  ASSERT_TRUE(Eventually([&] { return Exists(root / "running"); }));
  kill(shell->pid(), SIGTERM);
  kill(shell->pid(), SIGUSR1);
  EXPECT_EQ(shell->Wait().status, 0);
  EXPECT_EQ(Contents(root / "calls"), "scontrol requeue 7\nscontrol update JobId=7 StartTime=now\n");
}

TEST_F(ScriptTest, TheSecondUserSignalSavesAndEndsTheJob) {
  const std::unique_ptr<Process> shell = Start({});
  ASSERT_TRUE(Eventually([&] { return Exists(root / "running"); }));
  kill(shell->pid(), SIGUSR2);
  EXPECT_EQ(shell->Wait().status, 75);
  EXPECT_EQ(Contents(root / "calls"), "");
}

TEST_F(ScriptTest, AWholeNodeComesWithItsMemory) {
  EXPECT_THAT(SlurmScript(site, job).value(), HasSubstr("--exclusive\n#SBATCH --mem=0\n"));
  site.add_sbatch_options("--mem-per-cpu=2G");
  EXPECT_THAT(SlurmScript(site, job).value(), Not(HasSubstr("--mem=0")));
}

TEST_F(ScriptTest, OnlyASavedJobThatWasNotCancelledGoesOn) {
  site.set_max_restarts(0);
  for (const int status : {0, 1, 2}) EXPECT_EQ(Start({{"STATUS", absl::StrCat(status)}})->Wait().status, status);
  EXPECT_EQ(Start({{"STATUS", "75"}, {"STATE", "COMPLETING"}})->Wait().status, 75);
  EXPECT_EQ(Contents(root / "calls"), "");
  EXPECT_EQ(Start({{"STATUS", "75"}, {"REFUSES", "1"}})->Wait().status, 0);
  EXPECT_THAT(Contents(root / "calls"), HasSubstr("sbatch " + script.string()));
}

// A job on n1 to n4, whose first start fails. The nodes in $DEAD fail `doctor`, and $WRONG has a wrong device.
class RestartScriptTest : public ScriptTest {
 protected:
  RestartScriptTest() {
    Tool("srun", R"sh([[ $* == *" doctor "* ]] && { [[ ! $* =~ --nodelist=($DEAD)\  ]]; exit; }
                      echo "train $(grep -o -e '--nodelist.*--ntasks=[0-9]*' <<< "$*")" >> "$ROOT/calls"
                      [[ -e failed ]] || { touch failed; mkdir faults; exit 1; })sh");
    Tool("restarts", R"sh([[ $2 == --wrong_nodes ]] && { echo "$WRONG"; exit; }
                        printf '%s\n' "$@" >> "$ROOT/settled"; echo 1; exit $GIVES_UP)sh");
    Tool("squeue", R"([[ $* == *%x ]] && echo old || echo $STATE)");
    Tool("scontrol", R"([[ $1 == show ]] && exec printf '%s\n' n1 n2 n3 n4
                        echo "scontrol $*" >> "$ROOT/calls"; exit $REFUSES)");
    job.nodes = 4;
    site.set_ranks_per_node(2);
  }

  // Returns the calls of srun, scontrol and sbatch that start ranks or change the job.
  std::string Calls(Environment variables, int status = 0) const {
    Put(root / "calls", "");
    for (const char* name : {"failed", "faults"}) std::filesystem::remove(job.output_dir / name);
    variables.insert({"DEAD", "none"});
    const Finished finished = Start(variables)->Wait();
    EXPECT_EQ(finished.status, status) << finished.output;
    return Contents(root / "calls");
  }
};

TEST_F(RestartScriptTest, ItGoesOnWithAsManyGoodNodesAsFit) {
  EXPECT_EQ(Calls({}), "train \ntrain \n");
  EXPECT_EQ(Calls({{"DEAD", "n2"}}), "train \ntrain --nodelist=n1,n3,n4 --nodes=3 --ntasks=6\n");
  EXPECT_THAT(Contents(root / "settled"), HasSubstr("Restarted on 3 of 4 nodes: n1,n3,n4.\n--lost_nodes=n2\n"));
  job.unfit_counts = {3};
  EXPECT_EQ(Calls({{"WRONG", "n1"}}), "train \ntrain --nodelist=n2,n3 --nodes=2 --ntasks=4\n");
  EXPECT_THAT(ListFolder(job.output_dir).value(), testing::ElementsAre("failed", "faults", "file"));
}

TEST_F(RestartScriptTest, ASpareStandsByUntilItIsNeeded) {
  job.nodes = 3;
  site.set_spare_nodes(1);
  EXPECT_THAT(SlurmScript(site, job).value(), HasSubstr("#SBATCH --nodes=4\n"));
  EXPECT_EQ(Calls({{"DEAD", "n3"}}),
            "train --nodelist=n1,n2,n3 --nodes=3 --ntasks=6\ntrain --nodelist=n1,n2,n4 --nodes=3 --ntasks=6\n");
  site.set_max_restarts(0);
  EXPECT_THAT(SlurmScript(site, job), IsBadInput("no spare would ever be used"));
}

TEST_F(RestartScriptTest, WithTooFewNodesItIsRequeuedWithoutTheBadOnes) {
  site.set_min_nodes(3);
  EXPECT_THAT(Calls({{"DEAD", "n2"}, {"WRONG", "n4"}}),
              HasSubstr("train \nscontrol requeue 7\nscontrol update JobId=7 ExcNodeList=old,n2,n4 StartTime=now\n"));
  EXPECT_THAT(Calls({{"DEAD", "n2"}, {"WRONG", "n4"}, {"REFUSES", "1"}}), HasSubstr("sbatch --exclude=old,n2,n4 "));
}

TEST_F(RestartScriptTest, ItEndsWhenItGivesUpOrIsCancelledOrHasNoRestarts) {
  EXPECT_EQ(Calls({{"GIVES_UP", "1"}}, 1), "train \n");
  EXPECT_EQ(Calls({{"STATE", "COMPLETING"}}, 1), "train \n");
  // The marker of a script that was lost with its node.
  Put(job.output_dir / ".slurm-7.start", "lost-start n1\n");
  EXPECT_EQ(Calls({{"GIVES_UP", "1"}}, 1), "");
  EXPECT_THAT(Contents(root / "settled"), HasSubstr("--settle=lost-start"));
  site.set_max_restarts(0);
  EXPECT_EQ(Calls({}, 1), "train \n");
}

TEST_F(ScriptTest, GpusAreAskedForByNode) {
  ASSERT_OK(ParseText(R"(gpus_per_node: 4 cpus_per_rank: 12 needs_account: true master_suffix: "i")", "", site));
  EXPECT_THAT(SlurmScript(site, job), IsBadInput("--account"));
  site.set_account("project");
  job.image = "/a.sif";
  for (const char* text : {"--ntasks-per-node=4\n", "--gres=gpu:4\n", "--wait=60 --cpus-per-task=12", "exec --nv",
                           "DALLE2_MASTER_SUFFIX=i\n"}) {
    EXPECT_THAT(SlurmScript(site, job).value(), testing::AllOf(HasSubstr(text), Not(HasSubstr("gpus-per-task"))));
  }
  site.set_time("6");
  EXPECT_THAT(SlurmScript(site, job), IsBadInput("no time to train"));
}

TEST(TimeTest, ReadsEachOfSbatchsForms) {
  for (const auto& [text, seconds] : {std::pair{"90", 5400},
                                      {"2:30", 150},
                                      {"02:00:01", 7201},
                                      {"1-2", 93600},
                                      {"1-0:5", 86700},
                                      {"1-0:0:9", 86409}}) {
    EXPECT_EQ(SlurmSeconds(text).value(), seconds);
  }
  for (const char* text : {"", "2h", "1:2:3:4", "1:2-3", "1-2-3"})
    EXPECT_THAT(SlurmSeconds(text), IsBadInput("H:MM:SS")) << text;
}

TEST(ChecksTest, AFaultFailsOnlyTheJobsThatItWouldHurt) {
  using enum Finding::Verdict;
  const Needs cluster = {.gpus = true, .several_nodes = true};
  Host host = {.root = NewFolder()};
  EXPECT_EQ(CheckFabric(host, {}, {}).verdict, kOk);
  EXPECT_EQ(CheckFabric(host, {}, cluster).verdict, kWarning);
  EXPECT_EQ(CheckFabric(host, {}, {.efa = true}).verdict, kFailure);
  EXPECT_EQ(CheckFabric(host, {.devices = 4, .obstacles = {"x"}}, cluster).verdict, kFailure);
  EXPECT_EQ(CheckFabric(host, {.devices = 4, .obstacles = {"x"}}, {.gpus = true}).verdict, kWarning);
  EXPECT_EQ(CheckFabric(host, {.devices = 4, .topology_fault = "x"}, {.efa = true}).verdict, kFailure);
  EXPECT_EQ(CheckFabric(host, {.devices = 4, .topology_fault = "x"}, {.gpus = true}).verdict, kWarning);
  EXPECT_THAT(CheckFabric(host, {.devices = 4, .topology = "/p4d.xml"}, cluster).text, HasSubstr("topology /p4d.xml"));

  Put(host.At("/proc/self/limits"), "Max locked memory  65536  65536  bytes\n");
  EXPECT_EQ(CheckLockedMemory(host, cluster).verdict, kOk);
  Put(host.At("/sys/class/infiniband/mlx5_0/ports/1/state"), "1: DOWN\n");
  EXPECT_THAT(CheckLockedMemory(host, cluster).text, HasSubstr("ulimit -l unlimited"));
  EXPECT_THAT(CheckFabric(host, {}, cluster).text, HasSubstr("no InfiniBand port is active"));
  Put(host.At("/sys/class/infiniband/mlx5_1/ports/1/state"), "4: ACTIVE\n");
  EXPECT_THAT(CheckFabric(host, {}, cluster).text, HasSubstr("/dev/infiniband is missing"));
  Put(host.At("/dev/infiniband/uverbs0"), "");
  EXPECT_EQ(CheckFabric(host, {}, cluster).verdict, kOk);
  host.environment["NCCL_IB_DISABLE"] = "1";
  EXPECT_EQ(CheckFabric(host, {}, cluster).verdict, kFailure);

  EXPECT_EQ(CheckSharedMemory(64 << 20, {}).verdict, kOk);
  EXPECT_THAT(CheckSharedMemory(64 << 20, cluster).text, HasSubstr("--shm-size"));
}

}  // namespace
}  // namespace dalle2
