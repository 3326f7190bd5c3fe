// Data as people really have it: each file is read rightly, reported, or refused with its true cause.

#include <sys/resource.h>

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/scan.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/shard_set.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::Pair;
using ::testing::SizeIs;
using Strings = std::vector<std::string>;

constexpr SampleSpec kAsStored = {.image_embed_dim = SampleSpec::kAsStored, .captions = true};

class InputsTest : public testing::Test {
 protected:
  // Each usable sample's caption, by its colour. It fails the test if a sample has another one's embedding.
  absl::StatusOr<std::multimap<int, std::string>> Read(const std::string& url, const Strings& overrides = {}) {
    DataConfig config;
    RETURN_IF_ERROR(
        ApplyOverrides({"url=" + url, "image_size=2", "index_dir=" + indexes.string(), "remote.retries=0"}, config));
    RETURN_IF_ERROR(ApplyOverrides(overrides, config));
    ASSIGN_OR_RETURN(const Collection collection, Collection::Open(config, kAsStored));
    RETURN_IF_ERROR(collection.Check());
    const Layout& layout = *collection.layouts[0];
    std::multimap<int, std::string> samples;
    for (const Shard& shard : layout.Shards(Split::kAll)) {
      RETURN_IF_ERROR(ScanRecords(layout, shard, 64, [&](const std::vector<Record>& records) -> absl::Status {
        ASSIGN_OR_RETURN(const Scanned scanned, Decode(records, layout.read_plan(), *collection.context, std::nullopt, 1));
        for (int64_t row = 0; row < std::ssize(scanned.facts); ++row) {
          const bool has_image = scanned.batch.contains("image");
          const int sample = has_image ? ShardSet::SampleOf(scanned.batch.at("image")[row].data_ptr<uint8_t>()) : 0;
          if (has_image && scanned.batch.contains("image_embed"))
            EXPECT_EQ(scanned.batch.at("image_embed")[row].argmax().item<int>(), sample) << "a wrong pair";
          samples.emplace(sample, scanned.facts[row].caption);
        }
        return absl::OkStatus();
      }));
    }
    remarks = collection.context->skipped.Summary();
    for (const auto& [kind, tally] : collection.context->skipped.Remarks()) remarks += absl::StrJoin(tally.first, "\n");
    return samples;
  }

  static std::multimap<int, std::string> Captioned(int count) {
    std::multimap<int, std::string> samples;
    for (int i = 0; i < count; ++i) samples.emplace(i, absl::StrCat("picture ", i));
    return samples;
  }

  // 0.jpg to 3.jpg.
  void PutImages(const Path& folder) const {
    const Members members = set.MembersOf(0);
    for (int i = 0; i < 4; ++i) Put(folder / absl::StrCat(i, ".jpg"), members[2 * i].second);
  }

  void Serve(WebServer& server, const std::string& folder = "") const {
    for (int shard = 0; shard < 4; ++shard) {
      for (const Path& file : {set.tar(shard), set.npy(shard)})
        server.Put(folder + "/" + file.filename().string(), Contents(file));
    }
  }

  const ShardSet set{4, 4};
  const Path root = NewFolder();
  const Path indexes = NewFolder();
  const std::string embeddings = "image_embeddings_url=" + set.embeddings().string();
  std::string remarks;  // And skips, of the last Read.
};

TEST_F(InputsTest, ShardsNamedNOfMHaveTheirOwnNumbersAndNoGaps) {
  const auto name = [&](int shard) { return root / absl::StrFormat("train-%05d-of-00004.tar", shard); };
  for (int shard = 0; shard < 4; ++shard) Put(name(shard), Contents(set.tar(shard)));
  EXPECT_EQ(Read(root, {embeddings}).value(), Captioned(16));
  for (const int shard : {0, 2, 3}) {
    std::filesystem::rename(name(shard), indexes / "aside");
    EXPECT_THAT(Read(root), IsBadInput(name(shard).string() + " is missing"));
    std::filesystem::rename(indexes / "aside", name(shard));
  }
}

TEST_F(InputsTest, AShardThatIsLeftFromAnotherSeriesIsReported) {
  for (const char* name : {"train-0-of-1.tar", "train-0-of-2.tar", "train-1-of-2.tar"})
    Put(root / name, Contents(set.tar(0)));
  EXPECT_THAT(Read(root).value(), SizeIs(12));
  EXPECT_THAT(remarks, HasSubstr("several series, of 1 and of 2"));
}

TEST_F(InputsTest, EachFolderOfAPatternHasNoGaps) {
  for (const char* name : {"a/0.tar", "a/1.tar", "a/2.tar", "b/0.tar", "b/2.tar"})
    Put(root / name, Contents(set.tar(0)));
  EXPECT_THAT(Read(root / "*/*.tar"), IsBadInput("b/1.tar is missing"));
  EXPECT_THAT(Read(root / "{a/{0..2},b/{0,2}}.tar").value(), SizeIs(20));
}

TEST_F(InputsTest, AGapInFilesOfEmbeddingsIsReported) {
  std::filesystem::remove(set.npy(2));
  EXPECT_THAT(Read(set.embeddings()).value(), SizeIs(12));
  EXPECT_THAT(remarks, HasSubstr("img_emb_00002.npy is missing"));
}

TEST_F(InputsTest, ARowForEachImageIsNotTakenForARowForEachKey) {
  Members members = set.MembersOf(0);
  members.erase(members.begin() + 2, members.begin() + 4);
  Put(set.tar(0), EncodeTar(members));
  std::vector<float> values = set.EmbeddingsOf(0);
  values.erase(values.begin() + ShardSet::kEmbedDim, values.begin() + 2 * ShardSet::kEmbedDim);
  Put(set.npy(0), EncodeNpy(std::vector<int64_t>{3, ShardSet::kEmbedDim}, values));
  EXPECT_THAT(Read(set.data(), {embeddings}), IsBadInput("img_emb_00000.npy has 3 rows"));
}

TEST_F(InputsTest, MembersMayBeGzippedButNotApart) {
  Members members = set.MembersOf(0);
  members[1] = {"000000000.txt.gz", Contents("dalle2/io/testdata/caption.gz")};
  Put(root / "0.tar", EncodeTar(members));
  EXPECT_EQ(Read(root).value(), Captioned(4));
  std::ranges::stable_sort(members, {}, [](const auto& member) { return member.first.ends_with(".jpg"); });
  Put(root / "0.tar", EncodeTar(members));
  ASSERT_OK(Read(root));
  EXPECT_THAT(remarks, HasSubstr("--sort=name"));
}

TEST_F(InputsTest, AFileOfAnotherKindIsNamedAsWhatItIs) {
  Put(set.tar(1), "version https://git-lfs.github.com/spec/v1\n");
  ASSERT_OK(Read(set.data()));
  EXPECT_THAT(remarks, HasSubstr("git lfs pull"));
  Put(root / "urls.parquet", EncodeParquet({{"url", {"a"}}, {"caption", {"b"}}}));
  EXPECT_THAT(Read(root), IsBadInput("img2dataset"));
}

TEST_F(InputsTest, WhatAFolderHoldsBesideItsDataIsReported) {
  PutImages(root / "images");
  Put(root / "a.heic", "");
  Put(root / "lost.txt", "no image");
  Put(root / "images/0.txt", " \n");
  for (int start = 0; start < 2; ++start) {
    EXPECT_THAT(Read(root).value(), SizeIs(4));
    EXPECT_THAT(remarks, AllOf(HasSubstr("a.heic"), HasSubstr("lost.txt"), HasSubstr("0.jpg has an empty caption")));
  }
  for (int shard = 0; shard < 4; ++shard) Put(root / absl::StrCat("part", shard, "/0.tar"), Contents(set.tar(shard)));
  EXPECT_THAT(Read(root), IsBadInput("DIR/*/*.tar"));
  Put(root / "0.tar", Contents(set.tar(0)));
  ASSERT_OK(Read(root));
  EXPECT_THAT(remarks, HasSubstr("part3 are not read"));
}

TEST_F(InputsTest, ATableListsTheSamplesBelowIt) {
  PutImages(root / "images");
  PutImages(root / "edges");
  // The second row would be a header, if commas parted the cells.
  Put(root / "metadata.tsv", "file_name\ttext\nimages/0.jpg\tsky, path, trees\nimages/1.jpg\tsea\n");
  EXPECT_THAT(Read(root).value(), ElementsAre(Pair(0, "sky, path, trees"), Pair(1, "sea")));
  EXPECT_THAT(remarks, HasSubstr("6 images, such as"));
  EXPECT_THAT(Read(root, {"order_version=1"}).value(), SizeIs(8));
}

TEST_F(InputsTest, TiffAndGifAreReadButNotByOlderRuns) {
  PutImages(root);
  for (const char* name : {"lzw.tiff", "animated.gif"}) Put(root / name, Contents(Path("dalle2/io/testdata") / name));
  EXPECT_THAT(Read(root).value(), SizeIs(6));
  EXPECT_THAT(Read(root, {"order_version=1"}).value(), SizeIs(4));
  EXPECT_THAT(remarks, AllOf(HasSubstr("lzw.tiff"), HasSubstr("animated.gif")));
}

TEST_F(InputsTest, OurOwnOutputIsNotData) {
  PutImages(root);
  PutImages(root / "runs/a/samples");
  Put(root / "runs/a/resolved_config.textproto", "");
  PutImages(root / "seen");
  Put(root / "seen/.dump", "");
  EXPECT_THAT(Read(root).value(), SizeIs(4));
  EXPECT_THAT(remarks, IsEmpty());
}

TEST_F(InputsTest, ClipRetrievalsPathsMayStartAnywhereAndItsFilesMayBeMany) {
  PutImages(root / "images/x");
  const std::vector<float> values = set.EmbeddingsOf(0);
  for (int i = 0; i < 80; ++i) {
    Put(root / absl::StrCat("emb/img_emb/img_emb_", i, ".npy"),
        EncodeNpy(std::vector<int64_t>{1, ShardSet::kEmbedDim},
                  {&values[i % 4 * ShardSet::kEmbedDim], ShardSet::kEmbedDim}));
    Put(root / absl::StrCat("emb/metadata/metadata_", i, ".parquet"),
        EncodeParquet({{"image_path", {absl::StrCat("/another/machine/x/", i, ".jpg")}}}));
  }
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit few = {64, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  const auto samples = Read(root / "images", {"image_embeddings_url=" + (root / "emb").string()});
  setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_THAT(samples.value(), SizeIs(4));
}

TEST_F(InputsTest, PathsIntoAnotherFolderAreNotTakenForThisOnes) {
  PutImages(root / "val");
  const std::vector<float> values = set.EmbeddingsOf(0);
  Put(root / "emb/img_emb/img_emb_0.npy", EncodeNpy(std::vector<int64_t>{4, ShardSet::kEmbedDim}, values));
  Put(root / "emb/metadata/metadata_0.parquet",
      EncodeParquet({{"image_path", {"train/1.jpg", "train/0.jpg", "val/0.jpg", "val/1.jpg"}}}));
  EXPECT_THAT(Read(root / "val", {"image_embeddings_url=" + (root / "emb").string()}), IsBadInput("several folders"));
}

TEST_F(InputsTest, AFileWithZerosAtTheGapsMayLackItsLastRow) {
  Members members = set.MembersOf(0);
  members.erase(members.begin() + 2, members.begin() + 4);
  Put(set.tar(0), EncodeTar(members));
  std::vector<float> values = set.EmbeddingsOf(0);
  std::fill_n(values.begin() + ShardSet::kEmbedDim, ShardSet::kEmbedDim, 0);
  values.resize(3 * ShardSet::kEmbedDim);
  Put(set.npy(0), EncodeNpy(std::vector<int64_t>{3, ShardSet::kEmbedDim}, values));
  EXPECT_THAT(Read(set.tar(0), {embeddings}).value(), ElementsAre(Pair(0, "picture 0"), Pair(2, "picture 2")));
}

TEST_F(InputsTest, OrderVersion1SkipsWhatItAlwaysHas) {
  const std::string gif = Contents("dalle2/io/testdata/animated.gif");
  const std::string jpeg = set.MembersOf(0)[0].second;
  Put(root / "0.tar", EncodeTar({{"0.jpg", gif}, {"1.jpg", jpeg}, {"1.json", R"({"caption": "a\ud83d"})"}}));
  EXPECT_THAT(Read(root / "0.tar").value(), AllOf(SizeIs(2), testing::Contains(Pair(0, "a\uFFFD"))));
  EXPECT_THAT(Read(root / "0.tar", {"order_version=1"}).value(), ElementsAre(Pair(0, "")));
  PutImages(root / "folder");
  Put(root / "folder/4.jpg", gif);
  EXPECT_THAT(Read(root / "folder").value(), SizeIs(5));
  EXPECT_THAT(Read(root / "folder", {"order_version=1"}).value(), SizeIs(4));
}

TEST_F(InputsTest, ATableBesideAFolderOfImagesIsNotTakenForTheData) {
  PutImages(root / "images");
  Put(root / "data/labels.parquet", EncodeParquet({{"label", {"a"}}}));
  EXPECT_THAT(Read(root).value(), SizeIs(4));
}

// tools/peer/record_parquet.py wrote these with Hugging Face's `datasets`.
TEST_F(InputsTest, ParquetFilesMayHoldTheImages) {
  const Path repository = "dalle2/tests/testdata/parquet";
  EXPECT_EQ(Read(repository).value(), Captioned(24));
  EXPECT_THAT(remarks, HasSubstr("test-00000-of-00001.parquet is not read"));
  EXPECT_EQ(Read(repository / "data/*.parquet").value(), Captioned(27));
  EXPECT_THAT(Read(repository, {"captions.column=alternatives"}).value(), testing::Contains(Pair(5, "image 5")));
  EXPECT_THAT(Read(repository, {"captions.column=label"}), IsBadInput("no column of text named label"));
  Put(root / "train-00001-of-00002.parquet", Contents(repository / "data/train-00001-of-00002.parquet"));
  EXPECT_THAT(Read(root), IsBadInput("train-00000-of-00002.parquet is missing"));
}

TEST_F(InputsTest, AnOutageDoesNotHideStoredEmbeddings) {
  WebServer server;
  Serve(server);
  const std::string url = server.url() + "/{00000..00003}.tar";
  ASSERT_EQ(Read(url).value(), Captioned(16));
  for (const char* name : {".npy", ".textproto"}) {
    server.Intercept([name](const std::string& request) {
      return absl::StrContains(request, name) ? std::optional(WebServer::Response("503 Busy", "")) : std::nullopt;
    });
    EXPECT_TRUE(absl::IsUnavailable(Read(url).status())) << name;
  }
}

TEST_F(InputsTest, ACommandThatEndsWellAfterAFaultIsRunAgainAndNotCached) {
  const Strings cached = {"remote.cache_dir=" + (root / "cache").string()};
  const std::string url = absl::StrCat("pipe:if mkdir ", (root / "once").string(),
                                       "; then head -c 5000; else cat; fi < ", set.tar(0).string());
  EXPECT_EQ(Read(url, cached).value(), Captioned(4));
  EXPECT_EQ(Read(url, cached).value(), Captioned(4));
  EXPECT_THAT(remarks, Not(HasSubstr("damaged")));
  EXPECT_TRUE(absl::IsUnavailable(Read("pipe:echo '<html>' # 0.tar").status()));
}

TEST_F(InputsTest, NamedShardsAreReadFromABucketThatRefusesListing) {
  WebServer server;
  Serve(server, "/closed");
  server.Intercept([](const std::string& request) {
    const bool is_allowed = absl::StrContains(request, ".tar ") || absl::StrContains(request, "img_emb_");
    return is_allowed ? std::nullopt
                      : std::optional(WebServer::Response("403 Forbidden", "<Error><Code>AccessDenied</Code></Error>"));
  });
  setenv("AWS_ENDPOINT_URL", server.url().c_str(), 1);
  EXPECT_EQ(Read("s3://closed/{00000..00003}.tar").value(), Captioned(16));
}

}  // namespace
}  // namespace dalle2
