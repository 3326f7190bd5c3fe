#include "dalle2/distributed/comm/c10d_group.h"

#include <unistd.h>

#include <thread>

#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/testing/status.h"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace dalle2 {
namespace {

// Starts two ranks with the variables that two torchrun agents would give them, and lets them exchange their names.
void ExpectRanksToMeet(int port, const std::string& use_agent_store, const std::vector<std::string>& restart_counts) {
  std::vector<std::jthread> ranks(2);
  for (int rank = 0; rank < 2; ++rank) {
    const Environment environment = {{"RANK", absl::StrCat(rank)},
                                     {"WORLD_SIZE", "2"},
                                     {"MASTER_ADDR", "127.0.0.1"},
                                     {"MASTER_PORT", absl::StrCat(port)},
                                     {"TORCHELASTIC_USE_AGENT_STORE", use_agent_store},
                                     {"TORCHELASTIC_RESTART_COUNT", restart_counts[rank]}};
    ranks[rank] = std::jthread([environment, rank] {
      ASSERT_OK_AND_ASSIGN(const World world, WorldFromEnvironment(environment));
      ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Communicator> group, Connect(world, std::chrono::seconds(30)));
      EXPECT_THAT(group->AllGather(absl::StrCat("rank ", rank)), testing::ElementsAre("rank 0", "rank 1"));
      group->Close();
    });
  }
}

// An agent counts a restart only if its own worker has failed.
TEST(ConnectTest, RanksMeetAtRankZeroThoughTheirAgentsCountOtherRestarts) {
  ASSERT_OK_AND_ASSIGN(const Listener free_port, Listen("127.0.0.1", 0));
  close(free_port.socket);
  ExpectRanksToMeet(free_port.port, "False", {"1", "2"});
}

TEST(ConnectTest, RanksMeetInAnAgentsStoreThatHoldsEarlierAttempts) {
  ASSERT_OK_AND_ASSIGN(const Listener listener, Listen("127.0.0.1", 0));
  const c10d::TCPStore agent("127.0.0.1", {.port = static_cast<uint16_t>(listener.port),
                                           .isServer = true,
                                           .waitWorkers = false,
                                           .masterListenFd = listener.socket});
  ExpectRanksToMeet(listener.port, "True", {"0", "0"});
  // A node that joins or leaves restarts the workers, and no agent counts that.
  ExpectRanksToMeet(listener.port, "True", {"0", "0"});
  ExpectRanksToMeet(listener.port, "True", {"1", "0"});
}

}  // namespace
}  // namespace dalle2
