// The ranks' votes: their result, and how many a run holds.

#include <thread>

#include "dalle2/config/fields.h"
#include "dalle2/distributed/comm/c10d_group.h"
#include "dalle2/distributed/comm/simulated_group.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {
namespace {

TEST(VoteTest, EveryRankHearsEveryFlagOnAnyNumberOfRanks) {
  for (const int size : {2, 3, 5}) {
    const Listener listener = Listen("127.0.0.1", 0).value();
    std::vector<std::jthread> threads(size);
    for (int rank = 0; rank < size; ++rank) {
      threads[rank] = std::jthread([&, rank] {
        const World world = {
            .rank = rank, .size = size, .master_port = listener.port, .master_socket = listener.socket};
        const std::unique_ptr<Communicator> group = Connect(world, std::chrono::seconds(60)).value();
        EXPECT_EQ(group->Vote(1U << rank), (1U << size) - 1);
        EXPECT_EQ(group->Vote(0), 0);
        for (int voter = 0; voter < size; ++voter) EXPECT_EQ(group->Vote(rank == voter ? 1U << 31 : 0), 1U << 31);
        group->Close();
      });
    }
  }
}

class CountingGroup : public SimulatedGroup {
 public:
  explicit CountingGroup(int& votes) : SimulatedGroup(0, 1, nullptr), votes_(votes) {}
  uint32_t Vote(uint32_t flags) override {
    ++votes_;
    return flags;
  }

 private:
  int& votes_;
};

int VotesOfRun(const Arguments& overrides) {
  const ShardSet data(3, 7);
  Config config;
  EXPECT_OK(ParseText(TinyConfig(data), "", config));
  EXPECT_OK(ApplyOverrides(overrides, config));
  int votes = 0;
  const Job job = {.group = std::make_unique<CountingGroup>(votes)};
  EXPECT_OK(Train(MakeTask(config, at::kCPU).value(), job, {.folder = NewFolder() / "run"}));
  return votes;
}

TEST(VoteTest, AStepHoldsOneWhateverItWatches) {
  const Arguments clocks = {"checkpoint.every_seconds=1000", "validation={every_steps: 0 every_seconds: 1000}"};
  EXPECT_EQ(VotesOfRun(clocks + Arguments{"train.steps=9"}) - VotesOfRun(clocks + Arguments{"train.steps=2"}), 7);
}

TEST(VoteTest, ASignalDuringTheLastStepIsHeard) {
  const ShardSet data(3, 7);
  Config config;
  ASSERT_OK(ParseText(TinyConfig(data), "", config));
  const Path folder = NewFolder() / "run";
  const auto has_logged_a_step = [&] { return !ReadFile(folder / "metrics.jsonl").value_or("").empty(); };
  const RunOptions options = {.folder = folder, .max_steps = 1, .stop_requested = has_logged_a_step};
  EXPECT_EQ(Train(MakeTask(config, at::kCPU).value(), Job(), options).value(), Ending::kInterrupted);
}

}  // namespace
}  // namespace dalle2
