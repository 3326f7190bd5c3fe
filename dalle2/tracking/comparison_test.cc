#include <regex>

#include "absl/strings/str_cat.h"
#include "dalle2/base/status.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tracking/metrics_reader.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/tracking/write_report.h"

namespace dalle2 {
namespace {

using testing::AllOf;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr std::string_view kDecoder = "decoder { unet { dim: 8 } } ";

// 20 steps. The batch has 4 samples up to step 10, and then `later_batch`.
void PutRun(const Path& folder, std::string_view config = kDecoder, int later_batch = 4) {
  std::string lines;
  for (int step = 1, samples = 0; step <= 20; ++step) {
    samples += step <= 10 ? 4 : later_batch;
    absl::StrAppend(&lines, R"({"step":)", step, R"(,"samples":)", samples, R"(,"loss":)", 1.0 / step, "}\n");
  }
  Put(folder / "metrics.jsonl", lines);
  Put(folder / "resolved_config.textproto", config);
}

// The first group of each match.
std::vector<std::string> Matches(const std::string& text, const std::string& pattern) {
  const std::regex regex(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), regex, 1), std::sregex_token_iterator()};
}

std::string Between(const std::string& text, const std::string& from, const std::string& to) {
  const std::string rest = text.substr(text.find(from));
  return rest.substr(0, rest.find(to));
}

std::vector<std::string> KeysThatDiffer(const std::string& html) {
  return Matches(Between(html, R"(<table class="keys">)", "</table>"), "<tr><td>([^<]*)");
}

class ComparisonTest : public testing::Test {
 protected:
  std::string List(const std::string& first, const std::string& second) const {
    return absl::StrCat((root / first).string(), ",", (root / second).string());
  }
  std::string Compare(const std::string& first, const std::string& second) const {
    return Contents(WriteReport(List(first, second)).value());
  }

  const Path root = NewFolder();
};

TEST_F(ComparisonTest, ListsTheKeysThatAResumeWouldFindChanged) {
  const std::string first = "decoder { unet { dim: 8 dim_mults: [1, 2] } } optimizer { weight_decay: 0.01 } seed: 0";
  const std::string second =
      "decoder { unet { dim: 16 dim_mults: [1, 4] } } optimizer { lr: 0.5 } evaluate { fid {} } train { bitwise: true "
      "}";
  PutRun(root / "a", first);
  PutRun(root / "b", second);
  Config a;
  Config b;
  ASSERT_OK(ParseText(first, "a", a));
  ASSERT_OK(ParseText(second, "b", b));
  std::vector<std::string> expected;
  for (const Difference& difference : Differences(a, b)) expected.push_back(difference.key);
  ASSERT_EQ(expected.size(), 5);
  const std::string html = Compare("a", "b");
  EXPECT_EQ(KeysThatDiffer(html), expected);
  EXPECT_THAT(html, HasSubstr(R"(<td>optimizer.lr<td class="grey">0.0001<td>0.5)"));
}

TEST_F(ComparisonTest, TellsZeroFromUnsetWhereTheyDiffer) {
  PutRun(root / "a", "optimizer { groups {} }");
  PutRun(root / "b", "optimizer { groups { weight_decay: 0 } }");
  EXPECT_THAT(KeysThatDiffer(Compare("a", "b")), ElementsAre("optimizer.groups[0].weight_decay"));
}

TEST_F(ComparisonTest, ShowsNoCredentialsAndKeepsTextAsText) {
  PutRun(root / "<b>a", R"(data { url: "https://me:hunter2@example.com/a.tar" } train { freeze: "<b>\377" })");
  PutRun(root / "b", R"(data { sources { url: "https://example.com/b.tar?token=hunter2" } })");
  AddEvent(root / "b", "amend", 10, {{"text", "</title><b>x"}});
  AddEvent(root / "b", "end", 20, {{"text", "<b>y"}});
  const std::string html = Compare("<b>a", "b");
  EXPECT_THAT(KeysThatDiffer(html), testing::UnorderedElementsAre("data.url", "data.sources[0].url", "train.freeze"));
  EXPECT_THAT(html, AllOf(Not(HasSubstr("hunter2")), HasSubstr("&lt;b&gt;a"), Not(HasSubstr("<b>a")),
                          Not(HasSubstr("<b>x")), Not(HasSubstr("<b>y")), Not(HasSubstr("\377"))));
}

TEST_F(ComparisonTest, OffersSamplesAsTheAxisOnlyIfBatchesDiffer) {
  PutRun(root / "a");
  PutRun(root / "same");
  PutRun(root / "b", kDecoder, 12);
  AddEvent(root / "b", "amend", 10, {{"text", "train.global_batch_size: 4, now 12"}});
  EXPECT_THAT(Compare("a", "same"), AllOf(Not(HasSubstr("by samples")), HasSubstr("The configs are the same.")));

  const std::string html = Compare("a", "b");
  // Where b's and a's curves end and where the mark stands, as shares of the axis.
  const auto places = [&](const std::string& axis) {
    const std::string chart = Between(html, "Training loss by " + axis, "</svg>");
    const double left = std::stod(Matches(chart, R"(class="rule" d="M([\d.]+))").at(0));
    const double right = std::stod(Matches(chart, R"(class="rule" d="[^"]*H([\d.]+))").at(0));
    std::vector<double> shares;
    for (const char* pattern : {R"(([\d.]+),[\d.]+ "/>)", R"(</title><path d="M([\d.]+))"}) {
      for (const std::string& x : Matches(chart, pattern)) shares.push_back((std::stod(x) - left) / (right - left));
    }
    return shares;
  };
  EXPECT_THAT(places("step"), ElementsAre(DoubleNear(1, 1e-3), DoubleNear(1, 1e-3), DoubleNear(0.5, 1e-3)));
  EXPECT_THAT(places("samples"),
              ElementsAre(DoubleNear(1, 1e-3), DoubleNear(80.0 / 160, 1e-3), DoubleNear(40.0 / 160, 1e-3)));
}

TEST_F(ComparisonTest, ListsAnInheritedOrRepeatedChangeOnce) {
  for (const char* name : {"parent", "branch"}) {
    PutRun(root / name);
    AddEvent(root / name, "start", 0);
    AddEvent(root / name, "amend", 5, {{"text", "ema.beta: 0.9, now 0.8"}});
  }
  AddEvent(root / "branch", "branch", 10, {{"text", "Branched from parent."}});
  for (int job = 0; job < 2; ++job) {
    AddEvent(root / "branch", "start", 10);
    AddEvent(root / "branch", "amend", 10, {{"text", "optimizer.lr: 2, now 1"}});
  }
  const std::string rows = "after step (\\d+<th>[^<]*<td class=\"lines\">[^<]*)";
  EXPECT_THAT(Matches(Compare("parent", "branch"), rows),
              ElementsAre("5<th>parent, branch<td class=\"lines\">Amended ema.beta: 0.9, now 0.8",
                          "10<th>branch<td class=\"lines\">Branched from parent.\nAmended optimizer.lr: 2, now 1"));

  // The parent's job was not killed by the branch's first start, which is no restart either.
  const std::string report = Contents(WriteReport(root / "branch").value());
  EXPECT_THAT(Matches(report, "(Started|Restarted|Branched from parent.\n<|was killed)"),
              ElementsAre("Started", "Branched from parent.\n<", "Started", "Restarted", "was killed"));
  EXPECT_THAT(report, HasSubstr("Restarts: 1."));
  EXPECT_THAT(Matches(report, "<g class=\"change[^>]*><title>([^ ]*)"), ElementsAre("Amended", "Branched"));
}

TEST_F(ComparisonTest, TheVerdictWarnsOnlyOfAChangeToTheData) {
  std::string lines;
  for (int step = 1; step <= 9; ++step) absl::StrAppend(&lines, R"({"step":)", step, R"(,"val_loss":1})", "\n");
  Put(root / "metrics.jsonl", lines);
  AddEvent(root, "amend", 7, {{"text", "optimizer.lr: 2, now 1"}});
  EXPECT_THAT(Contents(WriteReport(root).value()), Not(HasSubstr("The data was amended")));
  AddEvent(root, "amend", 3, {{"text", "the data has changed: 6 more images"}});
  EXPECT_THAT(Contents(WriteReport(root).value()), HasSubstr("The data was amended after step 3,"));
}

TEST_F(ComparisonTest, ARunWhoseEmaWasTurnedOffHasNoLastValueOfIt) {
  const std::string with_ema = R"({"step":1,"val_loss":3,"val_loss_ema":7})"
                               "\n";
  for (const char* name : {"on", "off"}) PutRun(root / name);
  Put(root / "on/metrics.jsonl", with_ema);
  Put(root / "off/metrics.jsonl", with_ema + R"({"step":2,"val_loss":2})" + "\n");
  EXPECT_THAT(Matches(Compare("on", "off"), R"(<td>([^<]*)<tr class="more">)"), ElementsAre("7", "–"));
}

TEST_F(ComparisonTest, ARecipeStandsForItsStartedStages) {
  Put(root / "recipe.textproto",
      "stage { name: 'prior' } stage { name: 'small' } stage { name: 'wide' } stage { name: 'later' }");
  EXPECT_THAT(WriteReport(root), IsBadInput("no stage of"));
  PutRun(root / "prior", "prior {}");
  PutRun(root / "small");
  PutRun(root / "wide", "decoder { unet { dim: 32 } }");
  const std::string png = EncodePng(Image{1, 1, 3, {1, 2, 3}});
  for (const char* stage : {"small", "wide"}) Put(GridFile(root / stage, 20), png);
  ASSERT_EQ(WriteReport(root).value(), root / "report.html");
  const std::string html = Contents(root / "report.html");
  EXPECT_THAT(html, HasSubstr("<h1>prior, small, wide</h1>"));
  EXPECT_THAT(KeysThatDiffer(html), ElementsAre("model", "decoder.unet.dim"));
  EXPECT_EQ(Matches(html, "(data:image/png)").size(), 2);
}

TEST_F(ComparisonTest, ACommaMayBePartOfAName) {
  for (const char* name : {"lr=1,dim=8/run", "lr=2,dim=8/run"}) PutRun(root / name);
  EXPECT_EQ(WriteReport(root / "lr=1,dim=8/run").value(), root / "lr=1,dim=8/run/report.html");
  const std::string list = List("lr=1,dim=8/run", "lr=2,dim=8/run/");
  EXPECT_EQ(WriteReport(list).value(), root / "lr=1,dim=8/run/comparison.html");
  ASSERT_OK(WriteReport(list, root / "page.html").status());
  EXPECT_THAT(Contents(root / "page.html"), HasSubstr("<h1>lr=1,dim=8/run, lr=2,dim=8/run</h1>"));
}

TEST_F(ComparisonTest, NamesWhatIsWrongWithAList) {
  PutRun(root / "a");
  EXPECT_THAT(WriteReport(List("a", "typo")), IsBadInput("typo has no metrics.jsonl"));
  EXPECT_THAT(WriteReport(List("a", "a/.")), IsBadInput("twice"));
  EXPECT_THAT(WriteReport((root / "a,").string()), IsBadInput("empty name"));
  EXPECT_FALSE(Exists(root / "a/comparison.html"));
  PutRun(root / "newer", "a_key_of_a_later_build: 1");
  EXPECT_THAT(Compare("a", "newer"), HasSubstr("newer is left out of the table"));
}

}  // namespace
}  // namespace dalle2
