// The order in which training gets the images of a folder and the rows of embeddings, and their captions.

#include <numeric>
#include <set>

#include "dalle2/config/fields.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/loader/dataset.h"
#include "dalle2/data/shuffle.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/shard_set.h"
#include "dalle2/testing/status.h"
#include "dalle2/text/clip_tokenizer.h"

namespace dalle2 {
namespace {

using ::testing::UnorderedElementsAreArray;
using Strings = std::vector<std::string>;

std::vector<int> Range(int begin, int end) {
  std::vector<int> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

std::unique_ptr<Dataset> Open(const Strings& options, const SampleSpec& spec) {
  DataConfig config;
  config.set_index_dir(NewFolder());
  EXPECT_OK(ApplyOverrides(options, config));
  return MakeDataset(Collection::Open(config, spec).value(), 1).value();
}

// Reads one piece after the other, each on its number of ranks and from the cursor of the one before.
std::vector<int> Read(const Dataset& data, Reading reading, const std::vector<int>& ranks, int batches,
                      const std::function<int(const TensorMap&)>& identify) {
  std::vector<int> samples;
  for (const int count : ranks) {
    std::vector<std::unique_ptr<Source>> sources;
    for (int rank = 0; rank < count; ++rank) {
      reading.slots = RangeOfRank(reading.global_batch, rank, count);
      sources.push_back(data.Open(reading).value());
    }
    for (int i = 0; i < batches * count; ++i) {
      const Batch batch = sources[i % count]->Next().value();
      if (i % count == 0) reading.cursor.Clear();
      reading.cursor.MergeFrom(batch.cursor);
      for (int64_t row = 0; row < reading.global_batch / count; ++row)
        samples.push_back(identify(SliceBatch(batch.tensors, row, row + 1)));
    }
    reading.batches_done += batches;
  }
  return samples;
}

TEST(FolderTest, EachEpochHasEachPictureOnceOnAnyRanks) {
  const Members members = ShardSet(1, 216).MembersOf(0);
  const Path folder = NewFolder();
  for (int i = 0; i < 216; ++i) Put(folder / absl::StrCat(i % 5, "/", i, ".jpg"), members[2 * i].second);
  const Strings options = {"url=" + folder.string(), "image_size=2", "shuffle_samples=10",
                           "splits={train: 1 val: 0 test: 0}"};
  const auto colour = [](const TensorMap& sample) {
    return ShardSet::SampleOf(sample.at("image").data_ptr<uint8_t>());
  };
  const std::vector<int> unbroken = Read(*Open(options, {}), {.global_batch = 6}, {1}, 72, colour);
  const std::vector<int> first(unbroken.begin(), unbroken.begin() + 216);
  const std::vector<int> second(unbroken.begin() + 216, unbroken.end());
  EXPECT_THAT(first, UnorderedElementsAreArray(Range(0, 216)));
  EXPECT_THAT(second, UnorderedElementsAreArray(Range(0, 216)));
  EXPECT_NE(first, second);
  EXPECT_EQ(Read(*Open(options, {}), {.global_batch = 6}, {2, 3, 6, 1}, 18, colour), unbroken);

  // More images move none of the old ones into another split.
  const auto held_out = [&] {
    const auto data = Open({options[0], options[1]}, {});
    const int64_t count = data->CountSamples(Split::kVal, 1000)->samples;
    return Read(*data, {.split = Split::kVal, .global_batch = count, .training = false, .exactly = count}, {1}, 1,
                colour);
  };
  const std::vector<int> all = held_out();
  EXPECT_NEAR(all.size(), 0.15 * 216, 15);
  ASSERT_OK(RemoveTree(folder / "0"));
  std::vector<int> rest = all;
  std::erase_if(rest, [](int i) { return i % 5 == 0; });
  EXPECT_THAT(held_out(), UnorderedElementsAreArray(rest));
}

TEST(RowsTest, SplitsAreRangesAndEachRankReadsItsOwn) {
  const SampleSpec spec = {.channels = 0,
                           .image_embed_dim = 4,
                           .text_embed_dim = 4,
                           .context_length = 12,
                           .tokenizer = &ClipTokenizer::BuiltIn(),
                           .always_tokens = true};
  const auto data = Open({"url=dalle2/tests/testdata/rows/img_emb", "max_rows=290",
                          "splits={train: 0.8 val: 0.1 test: 0.1}", "shuffle_samples=50"},
                         spec);
  const auto row = [&](const TensorMap& sample) {
    const int i = sample.at("image_embed")[0][0].item<int>();
    EXPECT_EQ(sample.at("text_embed")[0][3].item<int>(), i);
    std::vector<int64_t> tokens(12);
    spec.tokenizer->Encode(i == 21 ? "" : absl::StrCat("café ", i), tokens);
    EXPECT_TRUE(at::equal(sample.at("tokens")[0], at::tensor(tokens))) << i;
    return i;
  };
  const std::vector<int> unbroken = Read(*data, {.global_batch = 12}, {1}, 60, row);
  EXPECT_THAT(std::set(unbroken.begin(), unbroken.end()), UnorderedElementsAreArray(Range(0, 232)));
  EXPECT_EQ(Read(*data, {.global_batch = 12}, {2, 3, 4, 1}, 15, row), unbroken);
  EXPECT_THAT(Read(*data, {.split = Split::kTest, .global_batch = 29, .training = false, .exactly = 29}, {1}, 1, row),
              UnorderedElementsAreArray(Range(261, 290)));
  const DataCursor cursor = data->Open({.global_batch = 12, .slots = RangeOfRank(12, 1, 2)}).value()->Next()->cursor;
  EXPECT_EQ(std::pair(cursor.shards(), cursor.lanes_size()), std::pair(int64_t{4}, 2));
}

TEST(PermutationTest, HitsEachNumberOnce) {
  for (const int size : {1, 2, 3, 64, 1000}) {
    std::vector<int> numbers = Range(0, size);
    for (int& number : numbers) number = static_cast<int>(Permuted(number, size, 7));
    EXPECT_EQ(std::ranges::is_sorted(numbers) && size > 3, false);
    std::ranges::sort(numbers);
    EXPECT_EQ(numbers, Range(0, size));
  }
}

std::set<std::string> Drawn(const std::string& caption, bool per_line, const std::string& options) {
  DataConfig::Captions config;
  EXPECT_OK(ParseText(options, "", config));
  std::set<std::string> drawn;
  for (uint64_t seed = 0; seed < 200; ++seed)
    drawn.insert(ChooseCaption({.caption = caption, .caption_per_line = per_line}, config, seed));
  return drawn;
}

TEST(CaptionTest, LinesAreDrawnAndTagsShuffledAndDropped) {
  using Set = std::set<std::string>;
  EXPECT_EQ(Drawn("a\r\n\r\nb\r\n", true, ""), (Set{"a", "b"}));
  EXPECT_EQ(Drawn("a\nb", false, ""), Set{"a b"});
  EXPECT_EQ(Drawn("a\nb", false, "lines: one"), (Set{"a", "b"}));
  EXPECT_EQ(Drawn("a,b c ,", true, "shuffle_tags: true"), (Set{"a, b c", "b c, a"}));
  EXPECT_EQ(Drawn("a, b", true, "tag_drop_prob: 0.5"), (Set{"a", "b", "a, b"}));
}

}  // namespace
}  // namespace dalle2
