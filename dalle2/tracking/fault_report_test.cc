#include "dalle2/base/status.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tracking/allocation.h"
#include "dalle2/tracking/time_account.h"
#include "dalle2/tracking/write_report.h"

namespace dalle2 {
namespace {

using testing::AllOf;
using testing::DoubleNear;
using testing::HasSubstr;
using testing::Not;
using testing::Pointwise;

class FaultReportTest : public testing::Test {
 protected:
  // Each line is a step and its time.
  void Write(const std::string& events, const std::vector<std::pair<int, int>>& lines) const {
    std::string metrics;
    for (const auto& [step, time] : lines) absl::StrAppend(&metrics, "{\"step\":", step, ",\"time\":", time, "}\n");
    Put(run / "metrics.jsonl", metrics);
    Put(run / "events.jsonl", events);
  }

  void AddFault(int time, Fault fault) const {
    fault.start = absl::StrCat("start", time);
    fault.time = absl::FromUnixSeconds(time);
    ASSERT_OK(WriteFault(run, fault));
  }

  TimeAccount Account(int64_t saved_step = 0) const {
    const RunEvents events(run);
    StepTimes times(events);
    MetricsReader(run).Read(/*to_the_end=*/true, [&](const LoggedStep& logged) { times.Add(logged); });
    return AccountForTime(events, times, ReadFaults(run), saved_step);
  }

  std::string Html() const { return Contents(WriteReport(run).value()); }

  const Path run = NewFolder();
};

std::vector<double> Parts(const TimeAccount& account) {
  return {account.useful, account.again, account.detection, account.starting, account.unused};
}

std::vector<double> Loss(const Interruption& each) {
  return {each.steps_again, each.again_s, each.detection_s, each.restart_s.value_or(-1)};
}

auto Are(const std::vector<double>& values) { return Pointwise(DoubleNear(1e-6), values); }

// A step takes 2 s on 8 ranks, and 4 s on 4. The first allocation has 12 ranks and lasts from 1000 to 2100. Its first
// job hangs after step 155, and its second is killed after step 250. The second allocation lasts from 9000 to 9500.
TEST_F(FaultReportTest, AccountsForAHangAKillSparesAndTheQueue) {
  Write(R"({"event":"start","step":0,"time":1100,"began":1050,"ranks":8,"allocation":{"id":"a","began":1000,"ranks":12}}
{"event":"start","step":100,"time":1500,"began":1480,"ranks":4,"allocation":{"id":"a","began":1000,"ranks":12},)"
        R"("last_logged":{"step":150,"time":1400}}
{"event":"start","step":200,"time":9090,"began":9040,"ranks":8,"allocation":{"id":"b","began":9000,"ranks":8},)"
        R"("last_logged":{"step":250,"time":2100},"device":"GPU"}
{"event":"end","step":400,"time":9500,"text":"Done."})",
        {{50, 1200}, {100, 1300}, {150, 1700}, {200, 1900}, {400, 9490}});
  AddFault(1470, {.kind = FaultKind::kHang, .message = "rank 5 is stuck.", .step = 155, .action = "Restarted."});

  const TimeAccount account = Account();
  EXPECT_THAT(Parts(account), Are({8 * 200 + 4 * 400 + 8 * 410, 8 * 110 + 4 * 200, 8 * 60, 8 * 100 + 4 * 30 + 8 * 90,
                                   4 * 470 + 8 * 630}));
  EXPECT_NEAR(account.total(), 12 * 1100 + 8 * 500, 1e-6);
  ASSERT_EQ(account.interruptions.size(), 2);
  EXPECT_THAT(Loss(account.interruptions[0]), Are({55, 110, 60, 30}));
  EXPECT_THAT(Loss(account.interruptions[1]), Are({50, 200, 0, 90}));
  // 6,480 of 17,200 rank-seconds.
  EXPECT_THAT(Html(),
              AllOf(HasSubstr("37.7% of 4.778 GPU-hours did useful work"),
                    HasSubstr("<td>155<td>hang<td>rank 5 is stuck.<br>Restarted."),
                    HasSubstr("<b>3m20s</b><br>steps done again: 55, in 1m50s<br>detection: 1m00s<br>restart: 30s"),
                    HasSubstr("<td>250<td>killed<td>")));
}

TEST_F(FaultReportTest, AReleasedRunHasOnlyItsStartsEndsAndMetrics) {
  Write(R"({"event":"start","step":0,"time":1000,"ranks":2}
{"event":"start","step":25,"time":5000,"ranks":2}
{"event":"end","step":40,"time":5050,"text":"Done."})",
        {{10, 1030}, {20, 1060}, {30, 5015}, {40, 5045}});
  const TimeAccount account = Account();
  EXPECT_THAT(Parts(account), Are({2 * 75 + 2 * 50, 0, 0, 0, 0}));
  ASSERT_EQ(account.interruptions.size(), 1);
  EXPECT_FALSE(account.interruptions[0].fault);
}

TEST_F(FaultReportTest, GoingBackPastAnEarlierStartLosesThoseStepsToo) {
  Write(R"({"event":"start","step":0,"time":1000,"ranks":3}
{"event":"end","step":20,"time":1020,"text":"Stopped by a signal."}
{"event":"start","step":20,"time":2000,"ranks":3,"allocation":{"id":"p"}}
{"event":"end","step":50,"time":2030,"text":"Failed: a wrong device."}
{"event":"start","step":10,"time":2040,"ranks":2,"allocation":{"id":"p"},"last_logged":{"step":50,"time":2030}})",
        {{10, 1010}, {20, 2055}});
  AddFault(2030, {.kind = FaultKind::kWrongDevice, .step = 50});
  EXPECT_THAT(Parts(Account()), Are({3 * 10 + 2 * 15, 3 * 10 + 3 * 30, 0, 2 * 10, 25}));
}

TEST_F(FaultReportTest, AJobThatHasNotRestartedKeepsOnlyWhatItSaved) {
  Write(R"({"event":"start","step":0,"time":1000,"ranks":2})", {{10, 1010}, {30, 1030}});
  EXPECT_THAT(Parts(Account(20)), Are({60, 0, 0, 0, 0}));
  AddFault(1100, {.step = 34});
  AddFault(1200, {.step = 20});
  const TimeAccount account = Account(20);
  ASSERT_EQ(account.interruptions.size(), 2);
  EXPECT_THAT(Loss(account.interruptions[0]), Are({14, 14, 66, -1}));
  EXPECT_FALSE(account.interruptions[1].ended_a_job);
}

TEST_F(FaultReportTest, ABranchDoesNotCountItsParentsJobs) {
  Write(R"({"event":"start","step":0,"time":1000,"ranks":8}
{"event":"branch","step":10,"time":3000}
{"event":"start","step":10,"time":3010,"began":3005,"ranks":1})",
        {{10, 1010}, {20, 3030}});
  EXPECT_THAT(Parts(Account()), Are({20, 0, 0, 5, 0}));
  EXPECT_THAT(Html(), HasSubstr("<h2>Faults</h2><p>None."));
}

TEST_F(FaultReportTest, ShowsASlowDevicesLastCostAndKeepsTextAsText) {
  Write(R"({"event":"start","step":"x","time":1e300,"ranks":[],"allocation":7,"last_logged":"no"}
{"event":"slow","step":5,"named_at":9,"rank":3,"host":"<i>n2","share":0.2,"lost_rank_s":1800}
{"event":"slow","step":70,"named_at":9,"rank":3,"host":"<i>n2","share":0.3,"lost_rank_s":9000,"recovered":true})",
        {{1, 5}});
  AddFault(7, {.message = "<i>why", .step = -1, .culprits = {{.node = "<i>n1"}}, .action = "<i>what"});
  EXPECT_THAT(Html(),
              AllOf(HasSubstr("recovered by step 70<td>rank 3 on &lt;i&gt;n2"), HasSubstr("<td>30%<td>2.5"),
                    Not(HasSubstr("<td>20%")), HasSubstr("&lt;i&gt;why<br>At fault: &lt;i&gt;n1.<br>&lt;i&gt;what"),
                    Not(HasSubstr("<i>")), Not(HasSubstr("nan%"))));
}

TEST(AllocationTest, ARequeuedJobAndALoneProcessHaveNewAllocations) {
  const auto id = [](const Environment& environment) { return DescribeAllocation(environment, "n1 77")["id"]; };
  EXPECT_EQ(id({}), "");
  EXPECT_EQ(id({{"DALLE2_NPROC", "2"}}), "n1 77");
  EXPECT_NE(id({{"SLURM_JOB_ID", "5"}}), id({{"SLURM_JOB_ID", "5"}, {"SLURM_RESTART_COUNT", "1"}}));
  EXPECT_EQ(DescribeAllocation({{kAllocationVariable, "1000 24"}, {"TORCHELASTIC_RESTART_COUNT", "2"}}, "").dump(),
            R"({"began":1000,"continues":true,"id":"","ranks":24})");
}

}  // namespace
}  // namespace dalle2
