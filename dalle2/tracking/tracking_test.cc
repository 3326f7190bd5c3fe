#include <cmath>
#include <random>

#include "dalle2/base/status.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/tracking/verdict.h"
#include "dalle2/tracking/write_report.h"

namespace dalle2 {
namespace {

using testing::HasSubstr;
using testing::Not;
using Trend = Verdict::Trend;
using Shape = std::function<double(double)>;

// Each shape is of the share of the run that has passed.
Curves MadeUp(int points, double noise, const Shape& loss, const std::map<std::string, Shape>& held_out, int seed = 0) {
  std::mt19937 random(seed);
  std::normal_distribution<double> factor(1, noise);
  Curves curves;
  for (int i = 1; i <= 10 * points; ++i) {
    const double t = 0.1 * i / points;
    LoggedStep logged = {i, {{"loss", loss(t) * factor(random)}}};
    for (const auto& [name, shape] : held_out) {
      if (i % 10 == 0) logged.values[name] = shape(t) * factor(random);
    }
    curves.Add(logged);
  }
  return curves;
}

double Falls(double t) { return 2 - 1.5 * t; }
double Levels(double t) { return 1 + std::exp(-20 * t); }
double Turns(double t) { return 1 + 2 * (t - 0.4) * (t - 0.4); }

TEST(VerdictTest, TellsTheShapesApartThroughNoise) {
  for (const auto& [points, noise] : {std::pair{5, 1e-3}, {40, 5e-3}, {3000, 0.05}}) {
    for (int seed = 0; seed < 5; ++seed) {
      const auto trend = [&](const Shape& loss, const Shape& held_out) {
        return AssessRun(MadeUp(points, noise, loss, {{"val_loss", held_out}}, seed), "", false).trend;
      };
      EXPECT_EQ(trend(Falls, Falls), Trend::kImproving) << points;
      EXPECT_EQ(trend(Falls, Levels), Trend::kLevel) << points;
      EXPECT_EQ(trend(Falls, Turns), Trend::kOverfitting) << points;
      EXPECT_EQ(trend(Turns, Turns), Trend::kWorsening) << points;
    }
  }
  EXPECT_EQ(AssessRun(MadeUp(3, 1e-3, Falls, {{"val_loss", Falls}}), "", false).trend, Trend::kTooEarly);
}

TEST(VerdictTest, PicturesCountForMoreThanTheLoss) {
  const Curves curves = MadeUp(
      20, 1e-3, Levels, {{"val_loss", Levels}, {"fid", Falls}, {"clip_score", [](double t) { return 20 + 9 * t; }}});
  EXPECT_THAT(AssessRun(curves, "", false).reason,
              testing::AllOf(HasSubstr("fid was"), HasSubstr("no reason to stop")));
  EXPECT_EQ(AssessRun(curves, "clip_score", true).trend, Trend::kImproving);
  EXPECT_EQ(AssessRun(curves, "val_loss", false).trend, Trend::kLevel);
}

TEST(VerdictTest, SaysWhatShareTheLoaderTakes) {
  for (const auto& [wait, text] :
       {std::pair{0.04, "keeps up: the run waits for data 2%"}, {1.2, "holding the run back: it waits for data 60%"}}) {
    Curves curves;
    for (int i = 1; i < 20; ++i)
      curves.Add({i, {{"samples", 100 * i}, {"samples_per_s", 50}, {"data_wait_s", i == 1 ? 2 : wait}}});
    EXPECT_THAT(AssessRun(curves, "", false).loader, HasSubstr(text));
  }
}

TEST(ReaderTest, HoldsBackALineThatMayGrow) {
  const Path run = NewFolder();
  MetricsReader reader(run);
  std::vector<std::pair<int64_t, size_t>> seen;
  const auto read = [&](const std::string& text, bool to_the_end) {
    Put(run / "metrics.jsonl", "{\"step\":1}\ndamaged\n" + text);
    reader.Read(to_the_end, [&](const LoggedStep& logged) { seen.emplace_back(logged.step, logged.values.size()); });
  };
  read("{\"step\":2}\n\"half\":1}\n", false);
  read("{\"step\":2,\"evaluation_s\":1}\n{\"step\":3", false);
  read("{\"step\":2,\"evaluation_s\":1}\n{\"step\":3,\"loss\":null}\n", true);
  EXPECT_THAT(seen, testing::ElementsAre(std::pair(1, 0), std::pair(2, 1), std::pair(3, 0)));
}

TEST(ReportTest, StaysSmallAndKeepsTextAsText) {
  const Path run = NewFolder();
  std::string lines;
  for (int step = 1; step <= 30000; ++step)
    absl::StrAppend(&lines, "{\"step\":", step, ",\"loss\":", 1.0 / step, ",\"val_<b>\":1e308,\"lr\":0}\n");
  Put(run / "metrics.jsonl", lines);
  Image noise = {400, 400, 3, std::vector<uint8_t>(size_t{3} * 400 * 400)};
  std::ranges::generate(noise.pixels, std::minstd_rand());  // NOLINT(bugprone-random-generator-seed)
  const std::string png = EncodePng(noise);
  for (int64_t i = 1; i <= 78; ++i) Put(GridFile(run, 300 * i), png);
  const std::string hostile = "</script><b>\xff\"";
  AddEvent(run, "captions", 1, {{"captions", {hostile}}});
  AddEvent(run, "start", 1, {{"build", hostile}, {"ranks", "many"}});
  Put(run / "resolved_config.textproto", hostile);
  ASSERT_OK(WriteReport(run).status());
  const std::string html = Contents(run / "report.html");
  EXPECT_LT(html.size(), 7'000'000);
  EXPECT_THAT(html, testing::AllOf(HasSubstr("Step 23,400"), HasSubstr("<li>&lt;/script&gt;&lt;b&gt;"),
                                   Not(HasSubstr("</script><b>")), Not(HasSubstr("val_<b>")), Not(HasSubstr("nan,")),
                                   Not(HasSubstr(",nan"))));
  EXPECT_THAT(WriteReport(NewFolder()), IsBadInput("no metrics.jsonl"));
}

}  // namespace
}  // namespace dalle2
