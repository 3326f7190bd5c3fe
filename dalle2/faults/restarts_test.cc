#include "dalle2/faults/restarts.h"

#include <thread>

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "dalle2/faults/fence.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class RestartsTest : public testing::Test {
 protected:
  // A start that all ranks left without a word, after they had logged this step. Returns 0 if the job gives up.
  int FailAt(int step) const {
    Put(run / "metrics.jsonl", absl::StrCat(R"({"step":)", step, ",\"loss\":1}\n", R"({"step":99)"));
    return SettleFault(run, {.start = NewStartId(), .message = "Killed.", .max_restarts = 2}).value_or(0);
  }

  void RecordWrong(const std::vector<RankPlace>& culprits) const {
    ASSERT_OK(WriteFault(
        run, {.start = NewStartId(), .time = absl::Now(), .kind = FaultKind::kWrongDevice, .culprits = culprits}));
  }

  const Path run = NewFolder();
};

TEST_F(RestartsTest, TheFirstVersionOfTheRecordIsRead) {
  const std::vector<Fault> faults = ReadFaults("dalle2/faults/testdata");
  ASSERT_EQ(faults.size(), 1);
  EXPECT_EQ(absl::ToUnixMillis(faults[0].time), 1798862400500);
  EXPECT_EQ(faults[0].kind, FaultKind::kWrongDevice);
  EXPECT_EQ(faults[0].step, 700);
  EXPECT_THAT(faults[0].culprits, ElementsAre(RankPlace{9, "n2.cluster", "n2", 1, "aa01"}));

  ASSERT_OK(WriteFault(run, faults[0]));
  EXPECT_EQ(Contents(FaultFile(run, faults[0].start)), Contents(FaultFile("dalle2/faults/testdata", faults[0].start)));
  for (const char* text : {"", "[]", R"({"version": 2})", R"({"version": 1, "step": "x"})"}) {
    Put(FaultFile(run, "damaged"), text);
    EXPECT_EQ(ReadFaults(run).size(), 1) << text;
  }
  const std::string record = Contents(FaultFile(run, faults[0].start));
  for (const auto& [from, to] : {std::pair{"700", "700.5"}, {"\"rank\": 9", "\"rank\": 4294967305"}}) {
    Put(FaultFile(run, "damaged"), absl::StrReplaceAll(record, {{from, to}}));
    EXPECT_EQ(ReadFaults(run).size(), 1) << to;
  }
}

TEST_F(RestartsTest, ManyRanksLeaveOneFaultAndAWrongDeviceWins) {
  SetFaultStart("one", {{0, "a", "n1", 0, ""}, {1, "a", "n2", 0, ""}});
  SetFaultFolder(run);
  SetFaultStep(12);
  RecordFault(FaultKind::kHang, "first", {1});
  {
    std::vector<std::jthread> ranks(8);
    for (std::jthread& rank : ranks) rank = std::jthread([] { RecordFault(FaultKind::kCrash, "later", {0}); });
  }
  EXPECT_THAT(ListFolder(run / "faults").value(), ElementsAre("one.json"));
  EXPECT_EQ(ReadFaults(run).at(0).message, "first");
  EXPECT_EQ(ReadFaults(run).at(0).step, 12);

  RecordFault(FaultKind::kWrongDevice, "wrong", {1});
  ASSERT_OK(SettleFault(run, {.start = "one", .lost_nodes = {"n1"}, .max_restarts = 1}));
  EXPECT_THAT(WrongDevices(run), ElementsAre(PlaceOfRank(1)));
  EXPECT_EQ(ReadFaults(run).at(0).message, "wrong Lost n1.");
}

TEST_F(RestartsTest, OnlyAFaultAtALaterStepResetsTheCount) {
  std::vector<int> restarts;
  for (const int step : {50, 50, 60, 20, 55, 55, 55, 55}) restarts.push_back(FailAt(step));
  EXPECT_THAT(restarts, ElementsAre(1, 2, 1, 2, 0, 1, 2, 0));
  EXPECT_THAT(ReadFaults(run).back().action, HasSubstr("Gave up: 2 restarts in a row"));
}

TEST_F(RestartsTest, ASupervisorFindsTheStageAndAddsToItsOwnAccount) {
  Put(run / "recipe.textproto", "");
  Put(run / "prior/events.jsonl", "");
  Put(run / "decoder/events.jsonl", "");
  std::filesystem::last_write_time(run / "prior/events.jsonl",
                                   std::filesystem::file_time_type::clock::now() - std::chrono::hours(1));
  EXPECT_EQ(SettleFault(run, {.start = "a", .message = "Killed.", .max_restarts = 1}).value(), 1);
  EXPECT_EQ(SettleFault(run, {.start = "a", .lost_nodes = {"n3"}, .max_restarts = 1, .action = "Requeued."}).value(),
            1);
  const Fault fault = ReadFaults(run / "decoder").at(0);
  EXPECT_EQ(fault.kind, FaultKind::kLostNode);
  EXPECT_EQ(fault.message + " " + fault.action, "Killed. Lost n3. Requeued.");
  EXPECT_EQ(SettleFault(run, {.start = "b", .stage = "prior", .max_restarts = 1}).value(), 1);
  EXPECT_EQ(FindFaultFolder(run, "b"), run / "prior");
}

TEST_F(RestartsTest, AWrongDeviceIsLeftOutUntilItIsTakenBack) {
  const std::vector<RankPlace> gpus = {{0, "a", "a", 0, "01"}, {1, "a", "a", 1, "02"}, {2, "b", "b", 0, "03"}};
  // The GPU "03" has been moved to another node since.
  RecordWrong({{7, "c", "c", 5, "03"}, gpus[0]});
  EXPECT_THAT(RanksOnDevices(gpus, WrongDevices(run)), ElementsAre(0, 2));
  EXPECT_THAT(TakeDevicesBack(run, "b"), IsBadInput("leaves out no device of 'b'"));
  ASSERT_OK(TakeDevicesBack(run, "a"));
  EXPECT_THAT(RanksOnDevices(gpus, WrongDevices(run)), ElementsAre(2));
  ASSERT_OK(TakeDevicesBack(run, "03"));
  EXPECT_THAT(WrongDevices(run), IsEmpty());

  const std::vector<RankPlace> one_host = {{0, "a", "a", 0, ""}, {1, "a", "a", 0, ""}, {2, "a", "a", 0, ""}};
  EXPECT_THAT(RanksOnDevices(one_host, {one_host[1]}), ElementsAre(1));
}

TEST_F(RestartsTest, ARankThatWakesUpAfterItsRunHasGoneOnWritesNothing) {
  const auto wake_up = [&] {
    SetFaultStart("old", {});
    SetFaultFolder(run);
    EnableFence();
    _exit(WriteFileAtomically(run / "file", "old").ok() ? 0 : 3);
  };
  Put(run / ".lock", "old");
  EXPECT_FALSE(LockHolderHasFailed(run));
  ASSERT_OK(SettleFault(run, {.start = "old", .max_restarts = 1}));
  EXPECT_TRUE(LockHolderHasFailed(run));
  EXPECT_EXIT(wake_up(), testing::ExitedWithCode(0), "");

  Put(run / ".lock", "new");
  Put(run / "file", "new");
  EXPECT_FALSE(LockHolderHasFailed(run));
  EXPECT_EXIT(wake_up(), testing::ExitedWithCode(1), "has gone on without this process");
  EXPECT_EQ(Contents(run / "file"), "new");
}

}  // namespace
}  // namespace dalle2
