// Aspect buckets: the loader's order and cropping, and whole runs.

#include "dalle2/data/buckets.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/loader/dataset.h"
#include "dalle2/data/survey.h"
#include "dalle2/data/transform.h"
#include "dalle2/families/make_task.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;

DataConfig Parsed(const Arguments& overrides) {
  DataConfig config;
  CHECK_EQ(ApplyOverrides(overrides, config), absl::OkStatus());
  return config;
}

TEST(BucketSizesTest, TheDefaultsHaveAtMostTheSquaresArea) {
  std::vector<std::string> names;
  const std::vector<Bucket> buckets = BucketsOf(Parsed({"image_size=512", "buckets={}"})).value();
  names.reserve(buckets.size());
  for (const Bucket& bucket : buckets) names.push_back(bucket.name());
  EXPECT_THAT(names, ElementsAre("320x768", "384x640", "448x576", "512x512", "576x448", "640x384", "768x320"));
}

TEST(BucketSizesTest, MistakesAreNamed) {
  for (const auto& [text, message] : {std::pair{"buckets={sizes: '64'}", "has '64'"},
                                      {"buckets={sizes: '0x8'}", "has '0x8'"},
                                      {"buckets={sizes: ['8x4', '16x8']}", "the same aspect ratio"},
                                      {"buckets={sizes: '8x4' side_multiple: 4}", "one or the other"},
                                      {"buckets={side_multiple: 24}", "must divide"},
                                      {"random_crop={min_ratio: 0.5}", "its bucket's aspect ratio"}})
    EXPECT_THAT(BucketsOf(Parsed({"image_size=64", "buckets={}", text})).status(), IsBadInput(message));
}

// The width and the height of what is dark.
std::pair<int64_t, int64_t> DarkExtent(const std::vector<uint8_t>& pixels, const Bucket& size) {
  const at::Tensor dark = at::tensor(pixels, at::kByte).view({size.height, size.width}) < 128;
  return {dark.any(0).sum().item<int64_t>(), dark.any(1).sum().item<int64_t>()};
}

TEST(BucketFitTest, ASquareInTheImageStaysASquare) {
  Image image = {300, 200, 1, std::vector<uint8_t>(size_t{300} * 200, 255)};
  for (int y = 90; y < 110; ++y) std::fill_n(&image.pixels[y * 300 + 140], 20, 0);
  const std::string png = EncodePng(image);
  for (const char* fit : {"fit=crop", "fit=pad", "random_crop={min_scale: 0.6}"}) {
    const DataConfig config = Parsed({"image_size=128", "buckets={}", fit});
    int whole = 0;
    for (const Bucket size : {Bucket{192, 80}, Bucket{144, 112}, Bucket{96, 160}}) {
      std::vector<uint8_t> out(size.pixels());
      ASSERT_OK(FitPicture(EncodedImage::Open(png).value(), config, size, 1, /*seed=*/size.width, out.data()));
      // A random crop may cut the square.
      const auto is_dark = [&](int x, int y) { return out[y * size.width + x] < 128; };
      if (is_dark(0, size.height / 2) || is_dark(size.width - 1, size.height / 2)) continue;
      const auto [width, height] = DarkExtent(out, size);
      EXPECT_NEAR(width, height, 1) << fit << " " << size.name();
      whole += width >= 6 ? 1 : 0;
    }
    EXPECT_GE(whole, 2) << fit;
  }
}

// Sample i is a flat colour that spells i, and has the aspect ratio `ratios[i]`.
Path WriteImages(const std::vector<double>& ratios, bool as_tars, int first = 0) {
  Path folder = NewFolder();
  std::vector<Members> shards(4);
  for (int i = 0; i < std::ssize(ratios); ++i) {
    const auto width = static_cast<int>(std::lround(12 * ratios[i]));
    Image image = {width, 12, 3, {}};
    const std::array<uint8_t, 3> colour = {static_cast<uint8_t>((first + i) % 256),
                                           static_cast<uint8_t>((first + i) / 256), 0};
    for (int pixel = 0; pixel < 12 * width; ++pixel)
      image.pixels.insert(image.pixels.end(), colour.begin(), colour.end());
    const std::string name = absl::StrFormat("%04d", i);
    shards[i % 4].emplace_back(name + ".png", EncodePng(image));
    shards[i % 4].emplace_back(name + ".txt", "image " + name);
  }
  for (int shard = 0; shard < 4; ++shard) {
    if (as_tars) {
      Put(folder / absl::StrFormat("%05d.tar", shard), EncodeTar(shards[shard]));
      continue;
    }
    for (const auto& [name, bytes] : shards[shard]) Put(folder / name, bytes);
  }
  return folder;
}

// A fifth are tall, three tenths square and half wide.
std::vector<double> MixedRatios(int count) {
  std::vector<double> ratios;
  for (int i = 0; i < count; ++i) {
    const double draw = UnitInterval(Hash(5, i));
    ratios.push_back(draw < 0.2 ? 0.5 : (draw < 0.5 ? 1 : 2));
  }
  return ratios;
}

std::unique_ptr<Dataset> Open(const Arguments& overrides) {
  DataConfig config =
      Parsed(Arguments{"image_size=4", "splits={train: 1 val: 0 test: 0}", "buckets={sizes: ['4x4', '8x4', '2x4']}"} +
             overrides);
  config.set_index_dir(NewFolder());
  std::unique_ptr<Dataset> data = MakeDataset(Collection::Open(config, {}).value(), 1).value();
  DataIdentity identity;
  CHECK_EQ(data->Identify(identity).status(), absl::OkStatus());
  data->UseIdentity(identity);
  return data;
}

struct Seen {
  int sample;
  double bucket_ratio;

  bool operator==(const Seen&) const = default;
};

// The samples of `batches` global batches, read as `ranks` ranks would. Moves `reading` on past them.
std::vector<Seen> Read(const Dataset& data, Reading& reading, int batches, int ranks = 1) {
  std::vector<std::unique_ptr<Source>> sources;
  for (int rank = 0; rank < ranks; ++rank) {
    Reading own = reading;
    for (int64_t slot = rank * own.global_batch / ranks; slot < (rank + 1) * own.global_batch / ranks; ++slot)
      own.slots.push_back(slot);
    sources.push_back(data.Open(own).value());
  }
  std::vector<Seen> seen;
  for (int i = 0; i < batches; ++i) {
    reading.cursor.Clear();
    for (const auto& source : sources) {
      const Batch batch = source->Next().value();
      reading.cursor.MergeFrom(batch.cursor);
      const at::Tensor& images = batch.tensors.at("image");
      for (int64_t row = 0; row < images.size(0); ++row) {
        const uint8_t* colour = images.data_ptr<uint8_t>() + row * images.stride(0);
        seen.push_back({colour[0] + 256 * colour[1], static_cast<double>(images.size(2)) / images.size(1)});
      }
    }
  }
  reading.batches_done += batches;
  return seen;
}

std::vector<Seen> ReadFromStart(const Dataset& data, Reading reading, int batches) {
  return Read(data, reading, batches);
}

std::vector<int> TimesSeen(const std::vector<Seen>& seen, int samples) {
  std::vector<int> times(samples);
  for (const Seen& one : seen) ++times[one.sample];
  return times;
}

int Misplaced(const std::vector<Seen>& seen, const std::vector<double>& ratios) {
  return static_cast<int>(
      std::ranges::count_if(seen, [&](const Seen& one) { return one.bucket_ratio != ratios[one.sample]; }));
}

TEST(BucketOrderTest, AnEpochHasEachSampleOnceAndNearlyAllInTheirOwnBuckets) {
  const std::vector<double> ratios = MixedRatios(480);
  for (const bool as_tars : {false, true}) {
    const std::string url = "url=" + WriteImages(ratios, as_tars).string();
    const std::vector<Seen> seen =
        ReadFromStart(*Open({url, "lanes=2", "buckets.max_extra_crop=1"}), {.global_batch = 6}, 80);
    EXPECT_THAT(TimesSeen(seen, 480), testing::Each(1));
    // Buckets that were drawn without looking at the images would misplace 62%.
    EXPECT_LT(Misplaced(seen, ratios), 0.1 * 480);
  }
}

TEST(BucketOrderTest, AnImageThatWouldLoseTooMuchGivesWayToOneRepeat) {
  const std::vector<double> ratios = MixedRatios(480);
  const std::string url = "url=" + WriteImages(ratios, true).string();
  const std::vector<Seen> seen = ReadFromStart(*Open({url, "lanes=4"}), {.global_batch = 6}, 80);
  EXPECT_EQ(Misplaced(seen, ratios), 0);
  const std::vector<int> times = TimesSeen(seen, 480);
  EXPECT_EQ(std::ranges::max(times), 2);
  EXPECT_LT(std::ranges::count(times, 0), 0.15 * 480);
}

TEST(BucketOrderTest, RanksThreadsAndInterruptionsChangeNothing) {
  const std::vector<double> ratios = MixedRatios(100);
  const Path tars = WriteImages(ratios, true);
  const Path folder = WriteImages(ratios, false, 100);
  Put(folder / "0007.png", Contents(folder / "0007.png").substr(0, 45));
  const std::string mix =
      absl::StrCat("sources=[{url: '", tars.string(), "' weight: 2}, {url: '", folder.string(), "'}]");
  const Arguments windows = {"shuffle_samples=1", "buckets.window_steps=5"};
  for (const Arguments& more : {Arguments{"url=" + tars.string(), "lanes=3"},
                                Arguments{"url=" + tars.string(), "max_counted_gib=0"}, Arguments{mix}}) {
    const std::unique_ptr<Dataset> data = Open(windows + more);
    const std::vector<Seen> expected = ReadFromStart(*data, {.global_batch = 6}, 40);
    Reading reading = {.global_batch = 6, .threads = 2};
    std::vector<Seen> seen;
    for (const auto& [batches, ranks] : {std::pair{1, 2}, {4, 3}, {7, 1}, {5, 5}, {23, 2}})
      std::ranges::copy(Read(*data, reading, batches, ranks), std::back_inserter(seen));
    EXPECT_EQ(seen, expected) << more.back();
  }
}

TEST(BucketOrderTest, ASourceFillsTheStepsOfItsOwnShapeByItsWeight) {
  const Path tall = WriteImages(std::vector<double>(40, 0.5), true);
  const Path wide = WriteImages(std::vector<double>(40, 2), true, 40);
  const auto data =
      Open({absl::StrCat("sources=[{url: '", tall.string(), "' weight: 3}, {url: '", wide.string(), "'}]"),
            "buckets.max_extra_crop=1"});
  int from_tall = 0;
  for (const Seen& one : ReadFromStart(*data, {.global_batch = 2}, 100)) {
    EXPECT_EQ(one.bucket_ratio, one.sample < 40 ? 0.5 : 2);
    from_tall += one.sample < 40 ? 1 : 0;
  }
  EXPECT_NEAR(from_tall, 150, 6);
}

TEST(BucketOrderTest, ALargerBatchFinishesTheWindowThatItFinds) {
  const auto data = Open({"url=" + WriteImages(MixedRatios(96), true).string(), "buckets.max_extra_crop=1"});
  Reading reading = {.global_batch = 4};
  std::vector<Seen> seen = Read(*data, reading, 6);
  reading.global_batch = 12;
  reading.sample_offset = 6 * (4 - 12);
  std::ranges::copy(Read(*data, reading, 6), std::back_inserter(seen));
  EXPECT_THAT(TimesSeen(seen, 96), testing::Each(1));
}

TEST(BucketOrderTest, OnlyTrainingAndValidationTakeBuckets) {
  const auto data = Open({"url=" + WriteImages(std::vector<double>(8, 2), true).string()});
  EXPECT_EQ(ReadFromStart(*data, {.global_batch = 2, .training = false}, 1)[0].bucket_ratio, 1);
  EXPECT_EQ(ReadFromStart(*data, {.global_batch = 2, .training = false, .in_buckets = true}, 1)[0].bucket_ratio, 2);
}

TEST(BucketSurveyTest, CountsAndDumpsEachImageInItsNearestBucket) {
  const Path folder = WriteImages({2.5, 0.5, 2, 1}, true);
  const DataConfig config =
      Parsed({"url=" + folder.string(), "image_size=4", "buckets={sizes: ['4x4', '8x4', '2x4']}"});
  const Collection collection = Collection::Open(config, {.metadata = true}).value();
  ASSERT_OK_AND_ASSIGN(const Survey survey, SurveyData(collection, {}, 1));
  EXPECT_THAT(survey.by_bucket, ElementsAre(1, 1, 2));
  EXPECT_NEAR(survey.cropped_by_buckets, 0.2, 1e-9);
  EXPECT_NEAR(survey.cropped_by_square, 0.6 + 0.5 + 0.5, 1e-9);
  const Path dump = NewFolder();
  ASSERT_OK(DumpSamples(collection, dump, 2, 0));
  const std::string png = Contents(dump / "0.png");
  EXPECT_EQ(EncodedImage::Open(png)->width(), 8);
  EXPECT_EQ(EncodedImage::Open(png)->height(), 4);
}

class BucketRunTest : public RunTest {
 protected:
  // Of a family, on images of three shapes.
  Arguments InBuckets(const std::string& family) const {
    Arguments arguments = {
        "data.image_embeddings_url=", "decoder.unet.image_embed_dim=", "decoder.sampler.cond_scale=1"};
    return arguments + AsFamily(family) +
           Arguments{"data.url=" + images.string(), "data.buckets={sizes: ['8x16', '8x8', '16x8']}", "train.steps=4"};
  }

  absl::StatusOr<Task> TaskOf(const Arguments& overrides) const {
    Config config;
    RETURN_IF_ERROR(ParseText(TinyConfig(data), "", config));
    RETURN_IF_ERROR(ApplyOverrides(overrides, config));
    return MakeTask(config, at::kCPU);
  }

  absl::Status Run(const std::string& name, const Arguments& arguments) const {
    Put(root / "buckets.textproto", TinyConfig(data));
    return TrainOnThreads(root / "buckets.textproto", root / name, arguments);
  }

  const Path images = WriteImages(MixedRatios(40), true);
};

TEST_F(BucketRunTest, AResumeOnOtherRanksHasTheSameBits) {
  const Arguments config =
      InBuckets("decoder") + Arguments{"train.bitwise=true", "train.micro_batch_size=1", "data.lanes=3"};
  ASSERT_OK(Run("whole", config));
  ASSERT_OK(Run("parts", config + Arguments{"--max_steps=1", "--nproc=2"}));
  ASSERT_OK(Run("parts", config + Arguments{"--nproc=3"}));
  EXPECT_TRUE(SameBits(SavedState(root / "parts"), SavedState(root / "whole")));
  EXPECT_EQ(Metric(root / "parts", "val_loss").size(), 1);
}

TEST_F(BucketRunTest, EachUnetTrainsOnEachShapeThroughAPipeline) {
  for (const std::string family : {"upsampler", "latent", "imagen", "elucidated"}) {
    Arguments config = InBuckets(family) + Arguments{"train.global_batch_size=2", "train.micro_batch_size=1"};
    if (family == "latent") config = config + Arguments{"decoder.upsampler={from_size: 4}"};
    if (family == "elucidated") config = config + Arguments{"imagen.upsampler.crop_size=6"};
    if (family == "imagen") config = config + Arguments{"--nproc=2", "parallel.pipeline_stages=2"};
    ASSERT_OK(Run(family, config)) << family;
    const std::map<int, double> losses = Metric(root / family);
    EXPECT_EQ(losses.size(), 4) << family;
    for (const auto& [step, loss] : losses) EXPECT_TRUE(std::isfinite(loss)) << family;
  }
}

TEST_F(BucketRunTest, MemoryIsPlannedForTheLargestBucket) {
  ASSERT_OK_AND_ASSIGN(const Task task,
                       TaskOf(InBuckets("latent") + Arguments{"data.buckets={sizes: ['8x8', '24x8']}"}));
  EXPECT_THAT(task.blank_batch(2).at("image").sizes(), ElementsAre(2, 3, 8, 24));
  EXPECT_THAT(task.blank_batch(2).at("latent").sizes(), ElementsAre(2, 4, 4, 12));
}

TEST_F(BucketRunTest, AModelRefusesSizesThatItCannotTake) {
  for (const char* family : {"prior", "clip", "vae", "dalle"})
    EXPECT_THAT(TaskOf(InBuckets(family)), IsBadInput("cannot train on data.buckets")) << family;
  EXPECT_THAT(TaskOf(InBuckets("latent") + Arguments{"data.buckets={}"}), IsBadInput("data.buckets.side_multiple=4"));
  const Arguments upsampler = InBuckets("upsampler");
  EXPECT_THAT(TaskOf(upsampler + Arguments{"data.buckets={sizes: '4x16'}"}), IsBadInput("upsampler.crop_size"));
  EXPECT_THAT(TaskOf(upsampler + Arguments{"decoder.upsampler={from_size: 3}", "data.buckets={sizes: '12x8'}"}),
              IsBadInput("multiples of 8"));
}

}  // namespace
}  // namespace dalle2
