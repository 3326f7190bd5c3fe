// `launch` and `doctor` as a user meets them. ci/slurm runs both on a real Slurm.

#include "dalle2/testing/files.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;

class ClusterCommandsTest : public RunTest {
 protected:
  Finished Launch(const Arguments& more) const {
    const Arguments launch = {CommandPath("launch"), "--config", root / "tiny.textproto", "--output_dir", root / "run"};
    return RunForked(launch + more, {{"PATH", root / "bin"}});
  }
};

TEST_F(ClusterCommandsTest, EachShippedSiteGivesAScript) {
  Put(root / "dalle2.sif", "");
  const Arguments common = {"--print", "--nodes=2",         "--account=a",
                            "--image", root / "dalle2.sif", "train.global_batch_size=16"};
  EXPECT_THAT(Launch(common + Arguments{"--site=aws_p4d"}),
              AllOf(Ends(0, "--gres=gpu:8"), Ends(0, "--bind /opt/amazon"), Ends(0, "train.device=cuda"),
                    Ends(0, "parallel.require_efa=true"), Ends(0, "--bind " + data.embeddings().string())));
  EXPECT_THAT(Launch(common + Arguments{"--site=juwels_booster"}),
              AllOf(Ends(0, "--partition=booster"), Ends(0, "SUFFIX=i")));
  EXPECT_THAT(Launch(common + Arguments{"--site=juwels_v100"}), Ends(0, "--partition=gpus"));
  EXPECT_THAT(Launch(common + Arguments{"site.gpus_per_node=2"}), Ends(0, "--ntasks-per-node=2"));
  EXPECT_THAT(Launch(common + Arguments{"data.url=/mnt/unseen/{a,b}/{0..9}.tar"}), Ends(0, "--bind /mnt/unseen \\"));
}

TEST_F(ClusterCommandsTest, MistakesAreFoundBeforeTheQueue) {
  EXPECT_THAT(Launch({"--site=aws_p4d"}), Ends(2, "no sample for some of 8 ranks"));
  EXPECT_THAT(Launch({"--site=juwels"}), Ends(2, "--site: cannot read juwels"));
  EXPECT_THAT(Launch({"site.gpu_per_node=2"}), Ends(2, "Did you mean gpus_per_node?"));
  EXPECT_THAT(Launch({"--image=image.tar"}), Ends(2, "apptainer build"));
  EXPECT_THAT(Launch({"--print", "data.url=nowhere"}), Ends(0, "warning: data.url: cannot read nowhere"));
  EXPECT_THAT(Launch({}), Ends(2, "Submit it with: sbatch " + (root / "run/job.sbatch").string()));

  Put(root / "bin/sbatch", "#!/bin/sh\necho submitted \"$1\"\n");
  std::filesystem::permissions(root / "bin/sbatch", std::filesystem::perms::owner_all);
  EXPECT_THAT(Launch({}), Ends(0, "submitted " + (root / "run/job.sbatch").string()));
  ASSERT_THAT(Train("run", {"--max_steps=1"}), Ends(0, ""));
  EXPECT_THAT(Launch({"seed=4"}), Ends(2, "another config"));
}

TEST_F(ClusterCommandsTest, DoctorTimesAnAllReduceAndNamesFaults) {
  const auto doctor = [](const Arguments& more) {
    return Process(Arguments{CommandPath("doctor"), "--nproc=2", "--megabytes=1"} + more,
                   {{"CUDA_VISIBLE_DEVICES", ""}})
        .Wait();
  };
  EXPECT_THAT(doctor({"--output_dir", root / "new/run"}), Ends(0, "1.0 MiB over 2 ranks by Gloo"));
  EXPECT_EQ(ListFolder(root).value(), Arguments{"tiny.textproto"});
  EXPECT_THAT(doctor({"--output_dir=/proc/run", "--require_gpus"}),
              AllOf(Ends(1, "FAILED   output folder"), Ends(1, "FAILED   GPUs"), Ends(1, "--require_gpus is given")));
}

}  // namespace
}  // namespace dalle2
