#include "dalle2/data/loader/dataset.h"

#include <numeric>
#include <set>

#include "absl/strings/substitute.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/loader/lane.h"
#include "dalle2/data/transform.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/shard_set.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAreArray;
using Strings = std::vector<std::string>;

absl::StatusOr<std::unique_ptr<Dataset>> Open(const ShardSet& set, const Strings& overrides = {}, uint64_t seed = 1) {
  DataConfig config;
  config.set_url(set.data());
  config.set_image_embeddings_url(set.embeddings());
  RETURN_IF_ERROR(ApplyOverrides({"image_size=4", "splits={train: 1 val: 0 test: 0}"}, config));
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  ASSIGN_OR_RETURN(Collection collection, Collection::Open(config, {.image_embed_dim = ShardSet::kEmbedDim}));
  ASSIGN_OR_RETURN(auto dataset, MakeDataset(std::move(collection), seed));
  RETURN_IF_ERROR(dataset->Check());
  DataIdentity identity;
  RETURN_IF_ERROR(dataset->Identify(identity).status());
  dataset->UseIdentity(identity);
  return dataset;
}

// The samples of `batches` global batches, as `ranks` ranks read them. The slots are dealt out like cards, so that the
// ranks share their lanes. Moves `reading` on past them.
std::vector<int> Read(const Dataset& dataset, Reading& reading, int batches, int ranks = 1) {
  std::vector<std::unique_ptr<Source>> sources;
  for (int rank = 0; rank < ranks; ++rank) {
    Reading own = reading;
    for (int64_t slot = rank; slot < reading.global_batch; slot += ranks) own.slots.push_back(slot);
    sources.push_back(dataset.Open(own).value());
  }
  std::vector<int> samples;
  for (int i = 0; i < batches; ++i) {
    reading.cursor.Clear();
    std::vector<TensorMap> shares;
    for (const auto& source : sources) {
      const Batch batch = source->Next().value();
      reading.cursor.MergeFrom(batch.cursor);
      shares.push_back(batch.tensors);
    }
    for (int64_t slot = 0; slot < reading.global_batch; ++slot) {
      const TensorMap& share = shares[slot % ranks];
      samples.push_back(ShardSet::SampleOf(share.at("image")[slot / ranks].data_ptr<uint8_t>()));
      EXPECT_EQ(share.at("image_embed")[slot / ranks].argmax().item<int>(), samples.back()) << "a wrong pair";
    }
  }
  reading.batches_done += batches;
  return samples;
}

std::vector<int> ReadFromStart(const Dataset& dataset, Reading reading, int batches, int ranks = 1) {
  return Read(dataset, reading, batches, ranks);
}

std::set<int> Distinct(const Dataset& dataset, Split split = Split::kTrain) {
  const std::vector<int> samples = ReadFromStart(dataset, {.split = split, .global_batch = 216, .exactly = 216}, 1);
  return {samples.begin(), samples.end()};
}

std::set<int> AllBut(int count, const std::set<int>& missing) {
  std::set<int> samples;
  for (int i = 0; i < count; ++i) {
    if (!missing.contains(i)) samples.insert(i);
  }
  return samples;
}

TEST(OrderTest, EachEpochHasEachSampleOnceInANewOrder) {
  const ShardSet set(4, 12);
  const auto dataset = Open(set, {"shuffle_samples=20"}).value();
  Reading reading = {.global_batch = 8};
  const std::vector<int> first = Read(*dataset, reading, 6);
  const std::vector<int> second = Read(*dataset, reading, 6);
  EXPECT_THAT(first, UnorderedElementsAreArray(AllBut(48, {})));
  EXPECT_THAT(second, UnorderedElementsAreArray(AllBut(48, {})));
  EXPECT_NE(first, second);
  EXPECT_NE(first, ReadFromStart(*Open(set, {"shuffle_samples=20"}, 2).value(), {.global_batch = 8}, 6));
  std::set<int> shards_in_batch;
  for (int i = 0; i < 8; ++i) shards_in_batch.insert(first[i] / 12);
  EXPECT_EQ(shards_in_batch.size(), 4);
}

TEST(OrderTest, ShardsOfAnySizesGiveEachSampleOnceOnAnyLanes) {
  const ShardSet set(7, 20);
  std::set<int> missing;
  for (int shard = 0; const int size : {20, 1, 13, 0, 7, 20, 2}) {
    Members members = set.MembersOf(shard);
    members.resize(2 * size);
    Put(set.tar(shard), EncodeTar(members));
    for (int row = size; row < 20; ++row) missing.insert(20 * shard + row);
    ++shard;
  }
  for (const char* lanes : {"lanes=1", "lanes=3", "lanes=4", "lanes=7"}) {
    const auto dataset = Open(set, {lanes, "shuffle_samples=12"}).value();
    for (const int batch : {2, 10, 100}) {
      const std::vector<int> samples = ReadFromStart(*dataset, {.global_batch = batch}, 200 / batch);
      for (auto epoch = samples.begin(); epoch + 63 <= samples.end(); epoch += 63)
        EXPECT_THAT(std::vector(epoch, epoch + 63), UnorderedElementsAreArray(AllBut(140, missing)))
            << lanes << ", batch " << batch;
    }
  }
  EXPECT_THAT(Open(set).value()->DescribeOrder(8, RangeOfRank(8, 0, 1)), testing::IsEmpty());
  EXPECT_THAT(Open(set, {"max_counted_gib=0"}).value()->DescribeOrder(8, RangeOfRank(8, 0, 1)),
              ElementsAre(HasSubstr("an epoch leaves out about")));
}

TEST(OrderTest, AValidationReadsAboutWhatItNeeds) {
  const ShardSet set(70, 3);
  const Path log = NewFolder() / "opened";
  const std::string url =
      absl::StrCat("url=pipe:f=", set.data().string(), "/{00000..00069}.tar; echo >> ", log.string(), "; cat $f");
  const auto dataset = Open(set, {url, "max_counted_gib=0"}).value();
  Put(log, "");
  EXPECT_THAT(ReadFromStart(*dataset, {.global_batch = 32, .training = false, .samples = 64}, 2), testing::SizeIs(64));
  EXPECT_EQ(Contents(log).size(), 32) << "a shard for each lane";
}

TEST(SplitTest, AShardThatIsListedTwiceKeepsEachSampleInOneSplit) {
  const ShardSet set(1, 60);
  const std::string splits = "splits={train: 0.5 val: 0.5 test: 0}";
  const auto twice = Open(set, {splits, absl::StrCat("url=", set.tar(0).string(), "::", set.tar(0).string())}).value();
  EXPECT_EQ(Distinct(*twice, Split::kVal), Distinct(*Open(set, {splits}).value(), Split::kVal));
}

TEST(OrderTest, RanksThreadsAndInterruptionsChangeNothing) {
  const ShardSet set(5, 9);
  Members members = set.MembersOf(2);
  members[4].second.resize(300);  // It looks like a JPEG, and fails only when it is decoded.
  members.resize(12);
  Put(set.tar(2), EncodeTar(members));
  for (const std::string option :
       {"lanes=1", "lanes=3", "lanes=", "shuffle=false", "resample=true", "max_counted_gib=0", "order_version=1"}) {
    const auto dataset = Open(set, {"shuffle_samples=16", option}).value();
    const std::vector<int> unbroken = ReadFromStart(*dataset, {.global_batch = 6}, 24);
    std::vector<int> pieced;
    Reading reading = {.global_batch = 6};
    for (const int batches : {1, 3, 2, 7, 5, 6}) {
      const int ranks = std::array{3, 5, 6, 1}[batches % 4];
      reading.threads = 1 + batches % 3;
      std::ranges::copy(Read(*dataset, reading, batches, ranks), std::back_inserter(pieced));
    }
    EXPECT_EQ(pieced, unbroken) << option;
    EXPECT_EQ(std::ranges::count(unbroken, 20), 0);
  }
}

TEST(OrderTest, OneShardFeedsFourRanks) {
  const auto dataset = Open(ShardSet(1, 8)).value();
  EXPECT_THAT(ReadFromStart(*dataset, {.global_batch = 4}, 2, 4), UnorderedElementsAreArray(AllBut(8, {})));
}

TEST(OrderTest, LanesGetEqualSharesAndFeedOneRankWhereTheyCan) {
  std::vector<int> taken(8);
  for (int batch = 0; batch < 8; ++batch) {
    for (int slot = 0; slot < 12; ++slot) {
      ++taken[LaneOfSlot(slot, batch, 12, 8)];
      EXPECT_EQ(LaneOfSlot(slot, batch, 12, 8) / 2, slot / 3);
    }
  }
  EXPECT_THAT(taken, testing::Each(12));
}

TEST(OrderTest, ACursorIsRefusedOnOtherShards) {
  const ShardSet set(3, 4);
  Reading reading = {.global_batch = 2};
  Read(*Open(set).value(), reading, 1);
  EXPECT_THAT(Open(set, {"url=" + (set.data() / "{00000..00001}.tar").string()}).value()->Open(reading),
              IsBadInput("other training shards (2) than when the checkpoint was saved (3)"));
}

TEST(SplitTest, SplitsAreDisjointAndIgnoreTheSeed) {
  for (const auto& [shards, rows] : {std::pair{2, 108}, {108, 2}}) {
    const ShardSet set(shards, rows);
    const auto dataset = Open(set, {"splits={train: 0.7 val: 0.2 test: 0.1}"}).value();
    std::vector<int> all;
    for (const auto& [split, share] : {std::pair{Split::kTrain, 0.7}, {Split::kVal, 0.2}, {Split::kTest, 0.1}}) {
      const std::set<int> samples = Distinct(*dataset, split);
      EXPECT_NEAR(samples.size() / 216.0, share, 0.1);
      EXPECT_EQ(dataset->CountSamples(split, 1000)->samples, samples.size());
      EXPECT_EQ(samples, Distinct(*Open(set, {"splits={train: 0.7 val: 0.2 test: 0.1}"}, 9).value(), split));
      all.insert(all.end(), samples.begin(), samples.end());
    }
    EXPECT_THAT(all, UnorderedElementsAreArray(AllBut(216, {})));
  }
}

// Each case spoils the middle one of three shards, which holds samples 8 to 15.
class FaultTest : public testing::Test {
 protected:
  void ExpectSkipped(const std::set<int>& missing, const std::string& mention, const Strings& overrides = {}) const {
    ASSERT_OK_AND_ASSIGN(const auto dataset, Open(set, overrides));
    EXPECT_EQ(Distinct(*dataset), AllBut(24, missing));
    EXPECT_THAT(dataset->SkippedSummary(), HasSubstr(mention));
  }

  const ShardSet set{3, 8};
  Members members = set.MembersOf(1);
  const std::set<int> whole_shard = {8, 9, 10, 11, 12, 13, 14, 15};
};

TEST_F(FaultTest, ACutTarKeepsItsWholeSamples) {
  const std::string bytes = Contents(set.tar(1));
  const size_t fifth = bytes.find("000010004.jpg");
  for (const size_t size : {fifth, fifth + 100, fifth + 700}) {
    Put(set.tar(1), bytes.substr(0, size));
    ExpectSkipped({12, 13, 14, 15}, "00001.tar");
  }
  for (const char* contents : {"", "<html>404</html>"}) {
    Put(set.tar(1), contents);
    ExpectSkipped(whole_shard, "00001.tar");
  }
}

TEST_F(FaultTest, RowsFollowKeysAndNotTheTarsOrder) {
  std::ranges::reverse(members);
  members.erase(members.begin() + 2, members.begin() + 4);
  members.insert(members.begin() + 1, {"._000010007.jpg", "resource fork"});
  members.push_back(members.back());  // The same key again.
  Put(set.tar(1), EncodeTar(members));
  ExpectSkipped({14}, "");
}

TEST_F(FaultTest, WhatIsNotAPictureIsSkipped) {
  members[0].second.resize(200);
  members[6].second = "<html>403 Forbidden</html>";
  members[8].second.resize(200);
  Put(set.tar(1), EncodeTar(members));
  ExpectSkipped({8, 11, 12}, "unreadable pictures: 3");
}

TEST_F(FaultTest, ACutEmbeddingFileLosesItsLastRows) {
  const std::string bytes = Contents(set.npy(1));
  Put(set.npy(1), bytes.substr(0, bytes.size() - 2 * 4 * ShardSet::kEmbedDim - 1));
  ExpectSkipped({13, 14, 15}, "img_emb_00001.npy");
  Put(set.npy(1), "");
  ExpectSkipped(whole_shard, "img_emb_00001.npy");
}

TEST_F(FaultTest, ReadingAheadDoesNotChangeTheStepAtWhichTooManySkipsStopTheRun) {
  Put(set.npy(1), "");
  for (const char* prefetch : {"prefetch=1", "prefetch=64"}) {
    ASSERT_OK_AND_ASSIGN(const auto dataset, Open(set, {prefetch, "lanes=1"}));
    ASSERT_OK_AND_ASSIGN(const auto source, dataset->Open({.global_batch = 16, .threads = 2}));
    // A batch is an epoch, which reads 24 samples and skips 8. The 42nd passes a thousand.
    SkipCount skips;
    for (int batch = 1; batch <= 42; ++batch) {
      ASSERT_OK(dataset->CheckSkipped(skips)) << prefetch << ", batch " << batch;
      skips.Add(source->Next()->skips);
    }
    EXPECT_THAT(dataset->CheckSkipped(skips), IsBadInput("336 of the 1,008 samples")) << prefetch;
  }
}

TEST_F(FaultTest, ZeroAndNanEmbeddingsAreSkipped) {
  std::vector<float> values = set.EmbeddingsOf(1);
  values[2 * ShardSet::kEmbedDim + 10] = 0;
  values[5 * ShardSet::kEmbedDim] = NAN;
  Put(set.npy(1), EncodeNpy(std::vector<int64_t>{8, ShardSet::kEmbedDim}, values));
  ExpectSkipped({10, 13}, "zero or non-finite embeddings: 2");
}

TEST_F(FaultTest, MissingFilesAreRefusedUnlessAllowed) {
  std::filesystem::remove(set.npy(1));
  EXPECT_THAT(Open(set), AllOf(IsBadInput("img_emb_00001.npy is missing"), IsBadInput("data.skip_missing_shards")));
  ExpectSkipped(whole_shard, "", {"skip_missing_shards=true"});
  std::filesystem::remove(set.tar(1));
  for (const char* pattern : {"", "*.tar", "{00000..00002}.tar", "{00000..}.tar"}) {
    const std::string url = "url=" + (set.data() / pattern).string();
    EXPECT_THAT(Open(set, {url}), AllOf(IsBadInput("00001.tar is missing"), IsBadInput("data.skip_missing_shards")));
    ExpectSkipped(whole_shard, "", {url, "skip_missing_shards=true"});
  }
}

TEST_F(FaultTest, AWrongShapeInAnyFileIsRefusedAtTheStart) {
  Put(set.npy(2), EncodeNpy(std::vector<int64_t>{8, 3}, std::vector<float>(24, 1)));
  EXPECT_THAT(Open(set), AllOf(IsBadInput("img_emb_00002.npy has shape (8, 3)"), IsBadInput("image_embed_dim")));
}

TEST_F(FaultTest, EmbeddingsMayBeInTheTars) {
  EXPECT_THAT(Open(set, {"image_embeddings_url="}), IsBadInput("neither data.image_embeddings_url nor encoder.clip"));
  const std::vector<float> values = set.EmbeddingsOf(1);
  members.insert(members.begin(),
                 {"000010000.npy", EncodeNpy(std::array{ShardSet::kEmbedDim}, {values.data(), ShardSet::kEmbedDim})});
  Put(set.tar(1), EncodeTar(members));
  EXPECT_THAT(Distinct(*Open(set, {"image_embeddings_url=", "max_skipped_share=1"}).value()), ElementsAre(8));
}

TEST(KeyTest, TooSmallAnIndexWidthGivesNoWrongPair) {
  const auto dataset = Open(ShardSet(1, 14), {"index_width=1"}).value();
  EXPECT_EQ(Distinct(*dataset), AllBut(10, {}));
  EXPECT_THAT(dataset->SkippedSummary(), HasSubstr("data.index_width"));
}

TEST(PatternTest, ExpandsRangesAndLists) {
  const auto expand = [](std::string_view pattern) {
    Strings texts;
    std::ranges::transform(ExpandBraces(Url::Parse(pattern).value(), Storage()).value(), std::back_inserter(texts),
                           &Url::text);
    return texts;
  };
  EXPECT_THAT(expand("{a,b}/{08..10}.tar"),
              ElementsAre("a/08.tar", "a/09.tar", "a/10.tar", "b/08.tar", "b/09.tar", "b/10.tar"));
  EXPECT_THAT(expand("pipe:cat ${A,,}/{0..1}.tar | awk '{print}'"),
              ElementsAre("cat ${A,,}/0.tar | awk '{print}'", "cat ${A,,}/1.tar | awk '{print}'"));
  EXPECT_THAT(Open(ShardSet(1, 1), {"url={}.tar"}), IsBadInput("Write a range"));
  EXPECT_THAT(Open(ShardSet(1, 1), {"url=s3://key:secret@bucket/0.tar"}),
              AllOf(IsBadInput("takes no credentials"), testing::Not(IsBadInput("secret"))));
}

TEST(MixTest, SourcesGetTheirSharesOnAnyRanksAndAfterAnyInterruption) {
  const ShardSet set(3, 8);
  const auto source = [&](const std::string& shards, int weight) {
    return absl::Substitute("{url: '$0/$1.tar' image_embeddings_url: '$2' weight: $3}", set.data().string(), shards,
                            set.embeddings().string(), weight);
  };
  const auto dataset = Open(set, {"url=", "image_embeddings_url=",
                                  absl::StrCat("sources=[", source("{00000..00001}", 1), ",", source("00002", 3), "]")})
                           .value();
  const std::vector<int> unbroken = ReadFromStart(*dataset, {.global_batch = 12}, 100);
  EXPECT_NEAR(std::ranges::count_if(unbroken, [](int sample) { return sample >= 16; }), 900, 45);
  EXPECT_EQ(std::set(unbroken.begin(), unbroken.end()), AllBut(24, {}));
  std::vector<int> pieced;
  Reading reading = {.global_batch = 12};
  for (const int ranks : {3, 1, 4, 2}) {
    std::ranges::copy(Read(*dataset, reading, 25, ranks), std::back_inserter(pieced));
  }
  EXPECT_EQ(pieced, unbroken);
}

TEST(ResumeTest, DeepInAnEpochOnlyTheWindowsShardsAreReadAgain) {
  const ShardSet set(40, 5);
  const Path log = NewFolder() / "opened";
  const std::string url =
      absl::StrCat("url=pipe:f=", set.data().string(), "/{00000..00039}.tar; echo $f >> ", log.string(), "; cat $f");
  const auto dataset = Open(set, {url, "lanes=2", "shuffle_samples=16", "shuffle=false", "prefetch=1"}).value();
  Reading reading = {.global_batch = 2};
  Read(*dataset, reading, 70);
  Put(log, "");
  // Each lane has half of the shards, and has taken 70 samples. Its window holds samples 64 to 71, from its shards 12
  // to 14.
  EXPECT_THAT(Read(*dataset, reading, 1), ElementsAre(70, 170));
  const Strings opened = absl::StrSplit(Contents(log), '\n', absl::SkipEmpty());
  EXPECT_EQ(std::ranges::min(opened), set.tar(12));
  EXPECT_EQ(std::set(opened.begin(), opened.end()).size(), opened.size());
}

TEST(ListTest, AListNamesShardsAndIsNeverRun) {
  const ShardSet set(3, 4);
  Put(set.data() / "list.TXT", absl::StrCat("\xEF\xBB\xBF# two\r\n00000.tar\r\n\r\n", set.tar(2).string()));
  std::filesystem::copy(set.data() / "list.TXT", set.data() / "list.txt");
  EXPECT_EQ(Distinct(*Open(set, {"url=" + (set.data() / "list.txt").string()}).value()), AllBut(12, {4, 5, 6, 7}));
  const std::string list = "url=" + (set.data() / "list.TXT").string();
  EXPECT_EQ(Distinct(*Open(set, {list}).value()), AllBut(12, {4, 5, 6, 7}));
  EXPECT_EQ(Distinct(*Open(set, {absl::StrCat("url=", set.tar(0).string(), "::", set.tar(1).string())}).value()),
            AllBut(8, {}));
  Put(set.data() / "list.TXT", "pipe:touch ran");
  EXPECT_THAT(Open(set, {list}), IsBadInput("nothing in a file is run"));
  EXPECT_FALSE(Exists("ran"));
}

std::vector<uint8_t> Fit(const Image& image, const Strings& options, std::optional<uint64_t> seed = std::nullopt) {
  DataConfig config;
  EXPECT_OK(ApplyOverrides(options, config));
  std::vector<uint8_t> out(config.image_size() * config.image_size());
  const std::string png = EncodePng(image);
  EXPECT_OK(FitPicture(EncodedImage::Open(png).value(), config, SquareOf(config), 1, seed, out.data()));
  return out;
}

TEST(TransformTest, CropsPadsAndFlips) {
  const Image wide = {4, 2, 1, {1, 2, 3, 4, 5, 6, 7, 8}};
  EXPECT_THAT(Fit(wide, {"image_size=2", "flip=true"}), ElementsAre(2, 3, 6, 7));
  EXPECT_THAT(Fit(wide, {"image_size=4", "fit=pad"}),
              ElementsAre(255, 255, 255, 255, 1, 2, 3, 4, 5, 6, 7, 8, 255, 255, 255, 255));
  std::set<std::vector<uint8_t>> seen;
  for (uint64_t seed = 0; seed < 16; ++seed) seen.insert(Fit(wide, {"image_size=2", "flip=true"}, seed));
  EXPECT_THAT(seen, ElementsAre(ElementsAre(2, 3, 6, 7), ElementsAre(3, 2, 7, 6)));
}

TEST(TransformTest, ShrinkingAveragesFineStripes) {
  Image stripes = {64, 64, 1, std::vector<uint8_t>(64 * 64)};
  for (size_t i = 0; i < stripes.pixels.size(); i += 4) stripes.pixels[i] = 200;
  EXPECT_NEAR(Fit(stripes, {"image_size=4"})[5], 50, 1);
}

TEST(TransformTest, RandomBoxesHaveTheAreaAskedFor) {
  DataConfig::RandomCrop crop;
  ASSERT_OK(ParseText("min_scale: 0.2 max_scale: 0.4", "", crop));
  double area = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    const Box box = RandomBox(300, 200, crop, seed);
    ASSERT_TRUE(box.left >= 0 && box.top >= 0 && box.left + box.width <= 300 && box.top + box.height <= 200);
    area += box.width * box.height / 60000.0 / 2000;
  }
  EXPECT_NEAR(area, 0.3, 0.005);
}

}  // namespace
}  // namespace dalle2
