// Which samples a run trains on when its data or its batch is amended. The tests watch the images that reach the model.

#include <set>

#include "absl/strings/str_format.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/collection.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {
namespace {

namespace fs = std::filesystem;
using Samples = std::vector<int>;

std::set<int> Below(int limit, const Samples& samples) {
  std::set<int> found;
  std::ranges::copy_if(samples, std::inserter(found, found.end()), [&](int sample) { return sample < limit; });
  return found;
}

class GrowingDataTest : public testing::Test {
 protected:
  // Takes more steps with --amend, and returns the samples that they trained on.
  absl::StatusOr<Samples> TrainMore(int64_t steps, const Arguments& overrides, const std::string& run = "run") {
    Config config;
    RETURN_IF_ERROR(ParseText(R"(vae { discrete { num_tokens: 2 codebook_dim: 2 hidden_dim: 2 num_layers: 1 } }
                                 data { image_size: 4 } train { global_batch_size: 36 steps: 1000 }
                                 validation { samples: 0 } grid { pictures: 0 })",
                              "test", config));
    config.mutable_data()->set_index_dir(root / "indexes");
    RETURN_IF_ERROR(ApplyOverrides(overrides, config));
    ASSIGN_OR_RETURN(Task task, MakeTask(config, at::kCPU));
    Samples seen;
    task.open_data = [&seen, open = task.open_data](const DataConfig& data, const Path& folder, Communicator& group) {
      absl::StatusOr<TrainingData> opened = open(data, folder, group);
      if (opened.ok()) opened->encode = std::bind_front(Watch, std::ref(seen));
      return opened;
    };
    const std::vector<int64_t> saved = CheckpointHistory(root / run).Steps().value();
    const RunOptions options = {
        .folder = root / run, .max_steps = steps + (saved.empty() ? 0 : saved[0]), .amend = true};
    absl::Status status;
    OnRanks(1, config, [&](const Job& job) { status = Train(task, job, options).status(); });
    RETURN_IF_ERROR(status);
    return seen;
  }

  static TensorMap Watch(Samples& seen, TensorMap batch, const Executor::Options& /*options*/) {
    const at::Tensor colours = (batch.at(keys::kImage).mean({2, 3}) * 255).to(at::kByte).contiguous();
    for (int64_t row = 0; row < colours.size(0); ++row)
      seen.push_back(ShardSet::SampleOf(colours[row].data_ptr<uint8_t>()));
    return batch;
  }

  std::string Shards(int first, int count) const {
    return absl::StrFormat("%s/{%05d..%05d}.tar", shards.data().string(), first, first + count - 1);
  }

  // `grow_to(n)` makes the data the first n samples, and returns its overrides. 12 steps are at least two epochs.
  void ExpectStableSplits(const std::vector<int>& sizes, const std::function<Arguments(int)>& grow_to) {
    Samples before;
    int size_before = 0;
    for (const int size : sizes) {
      ASSERT_OK_AND_ASSIGN(const Samples now, TrainMore(12, grow_to(size)));
      const std::set<int> trained = Below(size, now);
      const int common = std::min(size, size_before);
      EXPECT_EQ(Below(common, now), Below(common, before)) << size;
      EXPECT_THAT(static_cast<double>(trained.size()) / size, testing::DoubleNear(0.75, 0.1));
      EXPECT_TRUE(size < size_before || trained.size() > Below(common, now).size());
      // New samples come as often as old ones.
      const auto epochs = static_cast<double>(now.size()) / static_cast<double>(trained.size());
      for (const int sample : trained) EXPECT_NEAR(std::ranges::count(now, sample), epochs, 1) << sample;
      before = now;
      size_before = size;
    }
  }

  void ForgetIdentity(int step) const {
    const Path checkpoint = CheckpointHistory(root / "run").Folder(step);
    Manifest manifest = ReadManifest(checkpoint).value();
    manifest.clear_data();
    ASSERT_OK(WriteManifest(checkpoint, manifest));
  }

  const ShardSet shards{108, 2};
  const Path root = NewFolder();
};

TEST_F(GrowingDataTest, NoSampleChangesItsSplitAsShardsGrowPastAHundred) {
  ExpectStableSplits({160, 198, 216, 120}, [&](int size) { return Arguments{"data.url=" + Shards(0, size / 2)}; });
  // A new run on that many shards does hold out other samples.
  ASSERT_OK_AND_ASSIGN(const Samples few, TrainMore(12, {"data.url=" + Shards(0, 99)}, "few"));
  ASSERT_OK_AND_ASSIGN(const Samples many, TrainMore(12, {"data.url=" + Shards(0, 108)}, "many"));
  EXPECT_NE(Below(198, few), Below(198, many));
}

TEST_F(GrowingDataTest, NoSampleChangesItsSplitAsShardsShrinkBelowAHundred) {
  ExpectStableSplits({216, 160}, [&](int size) { return Arguments{"data.url=" + Shards(0, size / 2)}; });
}

TEST_F(GrowingDataTest, NoImageChangesItsSplitAsAFolderGrows) {
  ExpectStableSplits({150, 156, 216}, [&](int size) {
    for (int i = 0; i < size; ++i) {
      const Path file = root / "images" / absl::StrCat(i, ".jpg");
      if (!Exists(file)) Put(file, shards.MembersOf(i / 2)[i % 2 * 2].second);
    }
    return Arguments{"data.url=" + (root / "images").string()};
  });
}

TEST_F(GrowingDataTest, ACheckpointThatRecordedNoSplitRuleKeepsItsSplitsToo) {
  for (const auto& [first, then] : {std::pair{99, 108}, {100, 108}}) {
    fs::remove_all(root / "run");
    ASSERT_OK_AND_ASSIGN(const Samples before, TrainMore(24, {"data.url=" + Shards(0, first), "data.order_version=1"}));
    ForgetIdentity(24);
    EXPECT_THAT(TrainMore(1, {"data.url=" + Shards(1, then - 1)}), IsBadInput("--max_steps=25"));
    ASSERT_OK_AND_ASSIGN(const Samples after, TrainMore(24, {"data.url=" + Shards(0, then)}));
    EXPECT_EQ(Below(2 * first, after), Below(2 * first, before));
  }
}

TEST_F(GrowingDataTest, ARenumberedShardIsRefused) {
  ASSERT_OK(TrainMore(1, {"data.url=" + Shards(0, 5)}));
  fs::rename(shards.tar(2), shards.tar(5));
  fs::rename(shards.tar(9), shards.tar(2));
  EXPECT_THAT(TrainMore(1, {"data.url=" + Shards(0, 6)}), IsBadInput("00005.tar has the contents that 00002.tar had"));
}

TEST_F(GrowingDataTest, ANewBatchSizeOrAugmentationKeepsThePlaceInTheEpoch) {
  const Arguments all = {"data.url=" + Shards(0, 96), "data.splits={train: 1 val: 0 test: 0}"};
  ASSERT_OK_AND_ASSIGN(const Samples first, TrainMore(2, all + Arguments{"train.global_batch_size=32"}));
  ASSERT_OK_AND_ASSIGN(const Samples rest,
                       TrainMore(2, all + Arguments{"train.global_batch_size=64", "data.flip=true"}));
  std::set<int> epoch(first.begin(), first.end());
  epoch.insert(rest.begin(), rest.end());
  EXPECT_EQ(epoch.size(), 192);
}

TEST_F(GrowingDataTest, ASourceThatJoinsAMixGetsItsWeight) {
  ASSERT_OK_AND_ASSIGN(const Samples before, TrainMore(12, {"data.url=" + Shards(0, 50)}));
  for (const double weight : {3.0, 0.25}) {
    const std::string mix =
        absl::StrFormat(R"(data.sources=[{url: "%s" weight: %f}, {url: "%s"}])", Shards(50, 50), weight, Shards(0, 50));
    ASSERT_OK_AND_ASSIGN(const Samples mixed, TrainMore(24, {mix}));
    const auto added = static_cast<double>(std::ranges::count_if(mixed, [](int sample) { return sample >= 100; }));
    // The standard deviation is at most 0.015.
    EXPECT_NEAR(added / static_cast<double>(mixed.size()), weight / (weight + 1), 0.05);
    EXPECT_THAT(Below(100, mixed), testing::IsSubsetOf(Below(100, before)));
  }
}

TEST_F(GrowingDataTest, ShardsKeepTheirSplitsWhenTheSourcesAreRegrouped) {
  ASSERT_OK_AND_ASSIGN(const Samples before, TrainMore(12, {"data.url=" + Shards(0, 108)}));
  for (const auto& [first, second] : {std::pair{0, 54}, {54, 0}}) {
    const std::string mix =
        absl::StrFormat(R"(data.sources=[{url: "%s"}, {url: "%s"}])", Shards(first, 54), Shards(second, 54));
    ASSERT_OK_AND_ASSIGN(const Samples after, TrainMore(12, {mix}));
    EXPECT_EQ(Below(216, after), Below(216, before));
  }
  EXPECT_EQ(ReadManifest(CheckpointHistory(root / "run").Folder(36))->amendments_size(), 2);
}

TEST_F(GrowingDataTest, DataThatComesBackAndAFineTuneKeepTheSplits) {
  const std::string all = "data.url=" + Shards(0, 108);
  ASSERT_OK(TrainMore(1, {"data.url=" + Shards(0, 98)}));
  ASSERT_OK_AND_ASSIGN(const Samples before, TrainMore(12, {all}));
  ASSERT_OK_AND_ASSIGN(const Samples tuned,
                       TrainMore(12, {all, "train.init_from=" + (root / "run").string()}, "tuned"));
  EXPECT_EQ(Below(216, tuned), Below(216, before));
  for (int i = 0; i < 8; ++i) Put(root / "images" / absl::StrCat(i, ".jpg"), shards.MembersOf(i)[0].second);
  ASSERT_OK(TrainMore(1, {"data.url=" + (root / "images").string()}));
  ASSERT_OK_AND_ASSIGN(const Samples after, TrainMore(12, {all}));
  EXPECT_EQ(Below(216, after), Below(216, before));
}

TEST_F(GrowingDataTest, ShardsOfOneNumberCannotChangeTheirPlaces) {
  Put(root / "other/00000.tar", Contents(shards.tar(9)));
  const std::string other = root / "other";
  ASSERT_OK(TrainMore(1, {absl::StrCat("data.url=", Shards(0, 3), "::", other)}));
  const std::string mix = absl::StrFormat(R"(data.sources=[{url: "%s"}, {url: "%s"}])", Shards(0, 3), other);
  EXPECT_THAT(TrainMore(1, {mix}), IsBadInput("at another place among shards of one number"));
}

std::map<int, Split> SplitsOfRows(const Path& folder, DataConfig::SplitRule& rule) {
  DataConfig config;
  config.set_url(folder);
  *config.mutable_split_rule() = rule;
  const Collection collection = Collection::Open(config, {.image_embed_dim = SampleSpec::kAsStored}).value();
  const Layout& layout = *collection.layouts[0];
  rule = layout.SplitRule();
  std::map<int, Split> splits;
  for (const Split split : {Split::kTrain, Split::kVal, Split::kTest}) {
    for (const Shard& shard : layout.Shards(split)) {
      const std::unique_ptr<ShardReader> reader = layout.Open(shard, 0, std::nullopt).value();
      while (const std::optional<Record> record = reader->Next().value())
        splits[static_cast<int>(std::ranges::max_element(record->image_embed) - record->image_embed.begin())] = split;
    }
  }
  return splits;
}

TEST_F(GrowingDataTest, EmbeddingsThatAreSplitByRangeKeepTheirSplits) {
  const ShardSet rows(10, 7);
  const auto add = [&](int file) { Put(root / "rows" / rows.npy(file).filename(), Contents(rows.npy(file))); };
  for (int file = 1; file < 8; ++file) add(file);
  DataConfig::SplitRule rule;
  const std::map<int, Split> before = SplitsOfRows(root / "rows", rule);
  for (const int file : {0, 8, 9}) add(file);
  fs::remove(root / "rows" / rows.npy(3).filename());
  const std::map<int, Split> after = SplitsOfRows(root / "rows", rule);
  EXPECT_EQ(after.size(), 63);
  for (const auto& [row, split] : after) EXPECT_EQ(split, before.contains(row) ? before.at(row) : Split::kTrain) << row;
  // The first 37 of 49 rows were for training, and the last 5 for testing.
  EXPECT_EQ(after.at(7 + 36), Split::kTrain);
  EXPECT_EQ(after.at(7 + 37), Split::kVal);
  EXPECT_EQ(after.at(7 + 44), Split::kTest);
}

}  // namespace
}  // namespace dalle2
