// However a job ends, it saves what it can, harms nothing, and says why.

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;

class WaysOutTest : public RunTest {
 protected:
  size_t LoggedSteps() const { return std::ranges::count(ReadFile(run / "metrics.jsonl").value_or(""), '\n'); }
  std::vector<int64_t> SavedSteps() const { return CheckpointHistory(run).Steps().value(); }

  absl::Status TrainHere(const Arguments& more) const {
    return TrainOnThreads(root / "tiny.textproto", run, quiet + more);
  }

  // Runs the command under bash, with these redirections.
  static Arguments Redirected(const Arguments& command, const std::string& redirections) {
    return Arguments{"bash", "-c", "exec \"$@\" " + redirections, "bash"} + command;
  }

  // It answers with 503 once the run has logged this many steps.
  Arguments ServeUntil(WebServer& server, size_t steps) const {
    for (int shard = 0; shard < 3; ++shard)
      server.Put("/" + data.tar(shard).filename().string(), Contents(data.tar(shard)));
    server.Intercept([this, steps](const std::string&) {
      return LoggedSteps() >= steps ? std::optional(WebServer::Response("503 Busy", "")) : std::nullopt;
    });
    return {"data.url=" + server.url() + "/{00000..00002}.tar"};
  }

  const Path run = root / "run";
  const Arguments quiet = {"validation.samples=0", "grid.pictures=0"};
  const Arguments endless = quiet + Arguments{"train.steps=1000000", "checkpoint.every_steps=0"};
};

TEST_F(WaysOutTest, ASignalSavesAfterThePipeHasClosed) {
  for (const int signal : {SIGINT, SIGHUP}) {
    const size_t before = LoggedSteps();
    Process job(Redirected(TrainCommand("run", endless), "2> >(head -n 1)"));
    ASSERT_TRUE(Eventually([&] { return LoggedSteps() > before + 1; }));
    kill(job.pid(), signal);
    EXPECT_THAT(job.Wait(), Ends(75, ""));
    EXPECT_EQ(SavedSteps().at(0), LoggedSteps());
  }
}

TEST_F(WaysOutTest, ASignalDoesNotWaitForTheLoadersRetries) {
  WebServer server;
  Process job(
      TrainCommand("run", endless + ServeUntil(server, 3) + Arguments{"data.remote.retries=1000", "--nproc=2"}));
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(job.Output(), "Trying again"); }));
  kill(job.pid(), SIGTERM);
  EXPECT_THAT(job.Wait(), Ends(75, "The same command resumes"));
  EXPECT_THAT(SavedSteps(), ElementsAre(LoggedSteps()));
}

TEST_F(WaysOutTest, AReadErrorDuringValidationSavesAndTheResumeValidates) {
  WebServer server;
  const Arguments options = {"train.steps=1", "validation.samples=2", "data.remote.retries=0"};
  EXPECT_TRUE(absl::IsUnavailable(TrainHere(options + ServeUntil(server, 1))));
  EXPECT_THAT(SavedSteps(), ElementsAre(1));
  EXPECT_THAT(Metric(run, "val_loss"), IsEmpty());
  ASSERT_OK(TrainHere(options));
  EXPECT_THAT(Metric(run, "val_loss"), Not(IsEmpty()));
}

TEST_F(WaysOutTest, ARunWhoseCheckpointsAreGoneIsNotStartedAnew) {
  ASSERT_OK(TrainHere({"--max_steps=2"}));
  std::filesystem::rename(run / "checkpoints", root / "elsewhere");
  EXPECT_THAT(TrainHere({}), IsBadInput("has saved step 2"));
  std::filesystem::remove(run / ".saved_step");  // As in a folder that an older build wrote.
  EXPECT_THAT(TrainHere({}), IsBadInput("has saved step 2"));
  std::filesystem::create_directory_symlink(root / "unmounted", run / "checkpoints");
  EXPECT_THAT(TrainHere({}), IsBadInput("Mount its disk"));
  EXPECT_EQ(LoggedSteps(), 2);
}

TEST_F(WaysOutTest, AJobWhoseFolderIsReplacedWritesNothingThere) {
  Process job(TrainCommand("run", endless + Arguments{"--nproc=2"}));
  ASSERT_TRUE(Eventually([&] { return LoggedSteps() > 0; }));
  std::filesystem::rename(run, root / "moved");
  std::filesystem::create_directory(run);
  EXPECT_THAT(job.Wait(), Ends(1, "was deleted, moved or replaced"));
  EXPECT_THAT(ListFolder(run).value(), IsEmpty());
}

TEST_F(WaysOutTest, MilestonesAreSavedWhateverTheCadenceAndADamagedLineCostsOnlyItself) {
  ASSERT_OK(TrainHere({"--max_steps=5", "checkpoint={every_seconds: 3600 keep_every_steps: 2}"}));
  EXPECT_THAT(SavedSteps(), ElementsAre(5, 4, 2));
  Put(run / "metrics.jsonl", absl::StrReplaceAll(Contents(run / "metrics.jsonl"), {{R"("step":2,)", R"("step":92,)"}}));
  ASSERT_OK(TrainHere({"--max_steps=6"}));
  EXPECT_THAT(Metric(run),
              ElementsAre(testing::Key(1), testing::Key(3), testing::Key(4), testing::Key(5), testing::Key(6)));
}

TEST_F(WaysOutTest, OutputThatIsLostIsAnErrorAndAClosedLogSpoilsNoFile) {
  for (const char* redirection : {"> /dev/full", ">&-"})
    EXPECT_THAT(Process(Redirected(TrainCommand("run", {"--version"}), redirection)).Wait(),
                Ends(1, "standard output"));
  ASSERT_THAT(Process(Redirected(TrainCommand("run", quiet + Arguments{"--max_steps=2"}), "<&- >&- 2>&-")).Wait(),
              Ends(0, ""));
  EXPECT_EQ(Metric(run).size(), 2);
  EXPECT_THAT(Contents(run / ".lock"), IsEmpty());
}

TEST_F(WaysOutTest, ALoaderThatRunsOutOfMemoryGivesAdvice) {
  const Arguments command =
      Arguments{"prlimit", "--data=2000000000"} + TrainCommand("run", {"train.global_batch_size=2000000000"});
  EXPECT_THAT(Process(command).Wait(), AllOf(Ends(1, "lower train.global_batch_size"), Not(Ends(1, "frame #"))));
}

TEST_F(WaysOutTest, APathNeedNotBeUtf8) {
  const Path latin_1 = root / "caf\xE9";
  std::filesystem::rename(data.data(), latin_1);
  for (const char* stop : {"--max_steps=1", "--max_steps=2"})
    ASSERT_OK(TrainHere({"data.url=" + latin_1.string(), "--nproc=2", stop}));
  EXPECT_THAT(SavedSteps(), ElementsAre(2, 1));
}

TEST_F(WaysOutTest, SampleWritesOnlyOverItsOwnImages) {
  ASSERT_OK(TrainHere({"--max_steps=1"}));
  const auto sample = [&](const Path& out) {
    return Execute("sample", {"--checkpoint", run, "--image_embeds", data.npy(0), "--out", out});
  };
  for (int time = 0; time < 2; ++time) ASSERT_THAT(sample(root / "out"), Ends(0, "Wrote"));
  const std::string photo = data.MembersOf(0)[0].second;
  Put(root / "out/00003.png", photo);
  EXPECT_THAT(sample(root / "out"), Ends(2, "00003.png is not an image that dalle2 generated"));
  EXPECT_THAT(sample(root / "out/00003.png"), Ends(2, "is not an image that dalle2 generated"));
  EXPECT_EQ(Contents(root / "out/00003.png"), photo);
  EXPECT_THAT(sample(data.npy(0)), Ends(2, "is also an input"));
  Put(root / "mine.npy", EncodeNpy(std::vector<int64_t>{1}, std::vector<float>{1}));
  EXPECT_THAT(sample(root / "mine.npy"), Ends(2, "is not an array that dalle2 generated"));
  Put(root / "out/00003.png", Contents(root / "out/00000.png"));
  Put(root / "out/00007.png", Contents(root / "out/00000.png"));
  EXPECT_THAT(sample(root / "out"), Ends(0, "00007.png and any images after it are left from an earlier command"));
}

TEST_F(WaysOutTest, BuiltInDataIsNotWrittenOverTheUsers) {
  Put(run / "data/00000.tar", "mine");
  EXPECT_THAT(TrainHere({"data.url=builtin:shapes"}), IsBadInput("would write over"));
  EXPECT_EQ(Contents(run / "data/00000.tar"), "mine");
}

TEST_F(WaysOutTest, ADryRunWarnsOfWhatWouldGoWrong) {
  ASSERT_OK(TrainHere({"--max_steps=1"}));
  const Finished finished =
      Train("run", {"--dry_run", "train.steps=30", "train.init_from=nowhere", "data.url=0.tar", "data.url=1.tar"});
  for (const char* text : {"learning rate is 0 after step 20", "nowhere does not exist",
                           "holds a run with another config", "data.url is given 2 different values"})
    EXPECT_THAT(finished, Ends(0, text));
  const Finished misfits =
      Train("other", {"--dry_run", "encoder.clip=" + TinyClip().string(), "train.init_from=" + run.string(),
                      "decoder.unet.dim=24", "optimizer.lr=1", "optimizer={beta1: 0.5}"});
  for (const char* text :
       {"embeddings have length 8", "so it is of another model", "optimizer comes after optimizer.lr"})
    EXPECT_THAT(misfits, Ends(0, text));
  EXPECT_THAT(Train("other", {"--dry_run", "encoder.clip=/nowhere"}), Ends(0, "there is no /nowhere"));
  EXPECT_THAT(Train("run", {"--dry_run", "data.url=gs://bucket"}), Ends(2, "gs:// cannot be read"));
}

}  // namespace
}  // namespace dalle2
