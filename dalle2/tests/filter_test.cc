// data.filter, on the same 120 samples in each layout. Sample i has the grey level i, and the size and score below.

#include <numeric>
#include <set>

#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/loader/dataset.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAreArray;
using Samples = std::vector<int>;

constexpr int kSamples = 120;
constexpr const char* kAllTrain = "splits={train: 1 val: 0 test: 0}";
constexpr const char* kAllTests =
    R"(filter={min_side: 6 max_aspect_ratio: 1.25 fields {name: "score" min: 0.1 max: 0.8}})";

int Width(int i) { return 4 + i % 5 * 2; }
int Height(int i) { return 4 + i % 3 * 4; }
bool HasScore(int i) { return i % 7 != 0; }
double Score(int i) { return (i % 10) / 10.0; }

bool IsLarge(int i) { return Width(i) >= 6 && Height(i) >= 6; }
bool IsNotWide(int i) { return 4 * Width(i) <= 5 * Height(i); }
bool ScoresWell(int i) { return HasScore(i) && i % 10 >= 1 && i % 10 <= 8; }
bool PassesAll(int i) { return IsLarge(i) && IsNotWide(i) && ScoresWell(i); }

Samples Those(const std::function<bool(int)>& passes) {
  Samples samples(kSamples);
  std::iota(samples.begin(), samples.end(), 0);
  std::erase_if(samples, std::not_fn(passes));
  return samples;
}

std::string Png(int i, int width, int height) {
  return EncodePng({width, height, 3, std::vector<uint8_t>(size_t{3} * width * height, i)});
}

std::string JsonOf(int i) {
  return absl::StrCat(R"({"number": )", i, R"(, "score": )", HasScore(i) ? absl::StrCat(Score(i)) : "NaN", "}");
}

Members MembersOf(int i) {
  const std::string key = absl::StrFormat("%05d%04d", i / 30, i % 30);
  return {{key + ".png", Png(i, Width(i), Height(i))}, {key + ".txt", "an image"}, {key + ".json", JsonOf(i)}};
}

std::string Embeddings(int begin, int end) {
  std::vector<float> values;
  for (int i = begin; i < end; ++i) values.insert(values.end(), {static_cast<float>(i), 1});
  return EncodeNpy(std::array<int64_t, 2>{end - begin, 2}, values);
}

Path WriteData(std::string_view layout) {
  if (layout == "parquet") return "dalle2/tests/testdata/scored.parquet";
  Path folder = NewFolder();
  std::string table = "file_name,number,Score\n";
  for (int shard = 0; shard < 4; ++shard) {
    Members members;
    std::map<std::string, std::vector<double>> columns;
    for (int i = 30 * shard; i < 30 * shard + 30; ++i) {
      const Members own = MembersOf(i);
      members.insert(members.end(), own.begin(), own.end());
      absl::StrAppend(&table, own[0].first, ",", i, ",", HasScore(i) ? absl::StrCat(Score(i)) : "", "\n");
      columns["WIDTH"].push_back(Width(i));
      columns["HEIGHT"].push_back(Height(i));
      columns["number"].push_back(i);
      columns["score"].push_back(HasScore(i) ? Score(i) : NAN);
    }
    if (layout == "rows") {
      Put(folder / absl::StrCat("img_emb/img_emb_", shard, ".npy"), Embeddings(30 * shard, 30 * shard + 30));
      Put(folder / absl::StrCat("metadata/metadata_", shard, ".parquet"), EncodeParquet({}, columns));
    } else if (layout == "tars") {
      Put(folder / absl::StrFormat("%05d.tar", shard), EncodeTar(members));
      Put(folder / absl::StrFormat("img_emb_%05d.npy", shard), Embeddings(30 * shard, 30 * shard + 30));
    } else {
      for (const auto& [name, contents] : members) {
        if (layout == "neighbours" || !name.ends_with(".json")) Put(folder / name, contents);
      }
    }
  }
  if (layout == "table") Put(folder / "metadata.csv", table);
  return folder;
}

absl::StatusOr<std::unique_ptr<Dataset>> Open(const Path& url, const Arguments& overrides, const SampleSpec& spec = {},
                                              std::shared_ptr<Catalog> catalog = std::make_shared<Catalog>()) {
  DataConfig config;
  RETURN_IF_ERROR(ApplyOverrides(
      Arguments{"url=" + url.string(), "image_size=2", "shuffle_samples=8", "index_dir=" + NewFolder().string()} +
          overrides,
      config));
  ASSIGN_OR_RETURN(Collection collection, Collection::Open(config, spec, std::move(catalog)));
  ASSIGN_OR_RETURN(std::unique_ptr<Dataset> data, MakeDataset(std::move(collection), 1));
  RETURN_IF_ERROR(data->Check());
  DataIdentity identity;
  RETURN_IF_ERROR(data->Identify(identity).status());
  data->UseIdentity(identity);
  return data;
}

int SampleIn(const TensorMap& batch, int64_t row) {
  const int by_embedding = batch.contains(keys::kImageEmbed) ? batch.at(keys::kImageEmbed)[row][0].item<int>() : -1;
  const int by_image = batch.contains(keys::kImage) ? batch.at(keys::kImage)[row][0][0][0].item<int>() : -1;
  EXPECT_TRUE(by_embedding == by_image || std::min(by_embedding, by_image) < 0) << "a wrong pair";
  return std::max(by_embedding, by_image);
}

// Reads `batches` on each number of ranks in turn, each time from the last cursor.
Samples Read(const Dataset& data, Reading reading, const std::vector<int>& ranks, int batches) {
  Samples samples;
  for (const int count : ranks) {
    std::vector<std::unique_ptr<Source>> sources;
    for (int rank = 0; rank < count; ++rank) {
      reading.slots = RangeOfRank(reading.global_batch, rank, count);
      sources.push_back(data.Open(reading).value());
    }
    for (int i = 0; i < batches * count; ++i) {
      const Batch batch = sources[i % count]->Next().value();
      EXPECT_EQ(batch.skips.skipped, 0);
      if (i % count == 0) reading.cursor.Clear();
      reading.cursor.MergeFrom(batch.cursor);
      for (int64_t row = 0; row < reading.global_batch / count; ++row) samples.push_back(SampleIn(batch.tensors, row));
    }
    reading.batches_done += batches;
  }
  return samples;
}

Samples AllOfSplit(const Dataset& data, Split split = Split::kTrain) {
  const int64_t count = data.CountSamples(split, 1000)->samples;
  if (count == 0) return {};
  Samples samples = Read(data, {.split = split, .global_batch = count, .training = false, .exactly = count}, {1}, 1);
  std::ranges::sort(samples);
  return samples;
}

class EachLayout : public testing::TestWithParam<std::string> {
 protected:
  absl::StatusOr<std::unique_ptr<Dataset>> OpenWith(const Arguments& overrides) const {
    const bool has_embeddings = GetParam() == "rows" || GetParam() == "tars";
    return Open(url, overrides, {.channels = GetParam() == "rows" ? 0 : 3, .image_embed_dim = has_embeddings ? 2 : 0});
  }
  Samples Passing(const std::string& filter) const { return AllOfSplit(*OpenWith({kAllTrain, filter}).value()); }

  const Path url = WriteData(GetParam());
};

TEST_P(EachLayout, EachTestKeepsItsSamples) {
  EXPECT_EQ(Passing("filter.min_side=6"), Those(IsLarge));
  EXPECT_EQ(Passing("filter.max_aspect_ratio=1.25"), Those(IsNotWide));
  EXPECT_EQ(Passing("filter.min_aspect_ratio=1.5"), Those([](int i) { return 2 * Width(i) >= 3 * Height(i); }));
  EXPECT_EQ(Passing(R"(filter.fields={name: "score" min: 0.1 max: 0.8})"), Those(ScoresWell));
  EXPECT_EQ(Passing(R"(filter.fields={name: "score" max: 0.3 keep_missing: true})"),
            Those([](int i) { return !HasScore(i) || i % 10 <= 3; }));
}

TEST_P(EachLayout, AnEpochHasEachPassingSampleOnceOnAnyRanksAndAcrossResumes) {
  for (const auto& [filter, passes] :
       {std::pair{kAllTests, &PassesAll}, {R"(filter.fields={name: "score" min: 0.1 max: 0.8})", &ScoresWell}}) {
    ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Dataset> data, OpenWith({kAllTrain, filter}));
    const Samples expected = Those(passes);
    const auto epoch = std::ssize(expected);
    EXPECT_EQ(data->CountSamples(Split::kTrain, INT64_MAX)->samples, epoch);
    const Samples unbroken = Read(*data, {.global_batch = 6}, {1}, 28);
    EXPECT_THAT(Samples(unbroken.begin(), unbroken.begin() + epoch), UnorderedElementsAreArray(expected));
    EXPECT_THAT(Samples(unbroken.begin() + epoch, unbroken.begin() + 2 * epoch), UnorderedElementsAreArray(expected));
    EXPECT_EQ(Read(*data, {.global_batch = 6}, {2, 3, 6, 1}, 7), unbroken);
    EXPECT_EQ(data->SkippedSummary(), "");
  }
}

TEST_P(EachLayout, AStrictFilterWorksOnDataThatIsNotCounted) {
  ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Dataset> data,
                       OpenWith({kAllTrain, "max_counted_gib=0", "max_skipped_share=0",
                                 R"(filter={min_side: 1 fields {name: "number" min: 40 max: 41}})"}));
  const Samples unbroken = Read(*data, {.global_batch = 6}, {1}, 12);
  EXPECT_THAT(std::set(unbroken.begin(), unbroken.end()), ElementsAre(40, 41));
  EXPECT_EQ(Read(*data, {.global_batch = 6}, {3, 2}, 6), unbroken);
}

TEST_P(EachLayout, NoSampleMovesBetweenSplits) {
  const std::unique_ptr<Dataset> all = OpenWith({}).value();
  const std::unique_ptr<Dataset> filtered = OpenWith({kAllTests}).value();
  for (const Split split : {Split::kTrain, Split::kVal, Split::kTest}) {
    Samples expected = AllOfSplit(*all, split);
    std::erase_if(expected, std::not_fn(PassesAll));
    EXPECT_EQ(AllOfSplit(*filtered, split), expected);
  }
}

TEST_P(EachLayout, MistakesAreNamed) {
  EXPECT_THAT(OpenWith({R"(filter.fields={name: "scores" min: 0 keep_missing: true})"}).status(),
              AllOf(IsBadInput("none of 120 samples"), IsBadInput("Did you mean"), IsBadInput("number")));
  EXPECT_THAT(OpenWith({"filter.min_side=13"}).status(), IsBadInput("passes data.filter"));
  EXPECT_THAT(OpenWith({R"(filter.fields={name: "score" min: 2})"}).status(), IsBadInput("passes data.filter"));
  EXPECT_THAT(OpenWith({R"(filter.fields={name: "score"})"}).status(), IsBadInput("a min or a max"));
}

INSTANTIATE_TEST_SUITE_P(Filter, EachLayout, testing::Values("tars", "parquet", "table", "neighbours", "rows"),
                         [](const auto& info) { return info.param; });

TEST(DataFilterTest, ReadsParquetsUnsignedNumbersAndBools) {
  const std::string filter = R"(filter.fields=[{name: "hash" min: 4294967291}, {name: "even" min: 1}])";
  EXPECT_THAT(AllOfSplit(*Open(WriteData("parquet"), {kAllTrain, filter}).value()), ElementsAre(0, 2, 4));
}

TEST(DataFilterTest, SeesThroughImg2datasetsResizing) {
  const Path folder = NewFolder();
  for (int i = 0; i < kSamples; ++i) {
    Put(folder / absl::StrCat(i, ".png"), Png(i, 9, 9));
    Put(folder / absl::StrCat(i, ".json"),
        absl::StrFormat(R"({"width": 9, "height": 9, "original_width": %d, "original_height": %d})", Width(i),
                        Height(i)));
  }
  EXPECT_EQ(AllOfSplit(*Open(folder, {kAllTrain, "filter={min_side: 6 max_aspect_ratio: 1.25}"}).value()),
            Those([](int i) { return IsLarge(i) && IsNotWide(i); }));
  EXPECT_THAT(Open(folder, {"filter.min_side=10"}).status(), IsBadInput("passes data.filter"));
}

TEST(DataFilterTest, TheAspectRatioIsThatOfTheUprightImage) {
  // Noise, so that the file is longer than what is read as its header.
  Image wide = {300, 150, 3, std::vector<uint8_t>(size_t{3} * 300 * 150)};
  const at::Tensor noise = at::randint(256, {std::ssize(wide.pixels)}, at::kByte);
  std::copy_n(noise.data_ptr<uint8_t>(), wide.pixels.size(), wide.pixels.begin());
  const std::string png = EncodePng(wide);
  ASSERT_GT(png.size(), 100'000);
  const std::string exif("MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0", 26);
  const Path folder = NewFolder();
  Put(folder / "wide.png", png);
  Put(folder / "turned.png",
      std::string(png).insert(png.size() - 12, std::string("\0\0\0\x1a", 4) + "eXIf" + exif + "crc!"));
  Put(folder / "turned.jpg",
      EncodeJpeg(wide, 100).insert(2, std::string("\xff\xe1\0\x22", 4) + std::string("Exif\0\0", 6) + exif));
  Put(folder / "broken.jpg", "no image");
  const auto count = [&](const char* filter) {
    return Open(folder, {kAllTrain, filter}).value()->CountSamples(Split::kTrain, 9)->samples;
  };
  EXPECT_EQ(count("filter.max_aspect_ratio=1"), 2);
  EXPECT_EQ(count("filter.min_aspect_ratio=1"), 1);
}

TEST(DataFilterTest, OtherRanksTakeRankZerosResultAndAResumeNoticesNewScores) {
  const Path folder = WriteData("neighbours");
  const auto catalog = std::make_shared<Catalog>();
  const Batch batch = Open(folder, {kAllTrain, kAllTests}, {}, catalog).value()->Open({}).value()->Next().value();
  const auto received = std::make_shared<Catalog>();
  received->Merge(catalog->StopAndSerialize());
  Put(folder / MembersOf(Those(PassesAll)[0])[2].first, R"({"score": 0.9})");
  EXPECT_EQ(AllOfSplit(*Open(folder, {kAllTrain, kAllTests}, {}, received).value()), Those(PassesAll));
  EXPECT_FALSE(Open(folder, {kAllTrain, kAllTests}).value()->HasShardsOf(batch.cursor));
}

TEST(DataFilterTest, ReadsNumbersAsSpreadsheetsWriteThemOrSaysWhyNot) {
  const Path folder = NewFolder();
  for (int i = 0; i < 4; ++i) Put(folder / absl::StrCat(i, ".png"), Png(i, 2, 2));
  const Arguments filter = {kAllTrain, R"(filter.fields={name: "score" min: 0.5})"};
  Put(folder / "metadata.csv",
      "file_name;caption; Score\r\n0.png;a;0,75\r\n1.png;b;#N/A\r\n2.png;c; 5E-1\r\n3.png;d;0,125");
  EXPECT_THAT(AllOfSplit(*Open(folder, filter).value()), ElementsAre(0, 2));
  Put(folder / "metadata.csv", "file_name;caption;score\n0.png;a;1\n1.png;b;1,024\n");
  EXPECT_THAT(Open(folder, filter).status(), IsBadInput("1.png has '1,024' as its score"));
}

nlohmann::json Inspect(const Arguments& arguments) {
  const Finished done = Execute("inspect", Arguments{"--json", "data.image_size=2"} + arguments);
  EXPECT_EQ(done.status, 0) << done.output;
  return nlohmann::json::parse(done.output.substr(done.output.find("{\n")));
}

TEST(FilterCommandsTest, InspectCountsEachTestAndTheOtherCommandsKeepTheFields) {
  const Path root = NewFolder();
  const std::string filter = absl::StrCat("data.", kAllTests);
  const Arguments data = {"data.url=" + WriteData("neighbours").string(), "data.index_dir=" + root.string()};
  const nlohmann::json report = Inspect(data + Arguments{filter});
  EXPECT_EQ(report["samples"], Those(PassesAll).size());
  EXPECT_EQ(report["filter"]["dropped"], kSamples - Those(PassesAll).size());
  const nlohmann::json of_score = report["filter"]["tests"]["0.1 <= score <= 0.8"];
  EXPECT_EQ(of_score["drops"], kSamples - Those(ScoresWell).size());
  EXPECT_EQ(of_score["only_this_drops"],
            Those([](int i) { return IsLarge(i) && IsNotWide(i) && !ScoresWell(i); }).size());
  EXPECT_EQ(of_score["no_value"], kSamples - Those(HasScore).size());
  EXPECT_EQ(report["fields"]["score"]["max"], 0.9);
  EXPECT_EQ(report["fields"]["number"]["median"], 59);
  EXPECT_EQ(report["sizes"]["aspect_ratio"]["max"], 3);

  // `embed` stores all samples, and a prior's filter then chooses the same ones in the same splits.
  ASSERT_THAT(Execute("embed", data + Arguments{"--out", root / "rows", "encoder.clip=" + TinyClip().string(), filter}),
              Ends(0, "stores all samples"));
  const nlohmann::json rows = Inspect({"data.url=" + (root / "rows").string(), filter});
  for (const char* key : {"filter", "splits", "sizes"}) EXPECT_EQ(rows[key], report[key]) << key;

  ASSERT_THAT(Execute("convert", Arguments{"shards", "--out", root / "shards", "data.filter.min_side=6"} + data),
              Ends(0, absl::StrCat("Packed ", Those(IsLarge).size())));
  EXPECT_EQ(Inspect({"data.url=" + (root / "shards").string(), filter})["samples"], report["samples"]);
}

}  // namespace
}  // namespace dalle2
