// Data may move, but when it changes, a resume and `embed` notice. One sample has one split in all stages.

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/scan.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"

namespace dalle2 {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::IsEmpty;
using ::testing::Not;

// With new modification times.
Path CopyOf(const Path& folder) {
  Path copy = NewFolder();
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) Put(copy / entry.path().lexically_relative(folder), Contents(entry.path()));
  }
  return copy;
}

// Replaces text, and moves the file's time on, which within one tick of the clock it might not do by itself.
void Edit(const Path& file, const std::string& from, const std::string& to) {
  const fs::file_time_type before = fs::last_write_time(file);
  Put(file, absl::StrReplaceAll(Contents(file), {{from, to}}));
  fs::last_write_time(file, std::max(fs::last_write_time(file), before + std::chrono::milliseconds(1)));
}

absl::StatusOr<std::set<std::string>> CaptionsIn(const Path& url, Split split, const Arguments& overrides = {}) {
  DataConfig config;
  RETURN_IF_ERROR(ApplyOverrides(
      Arguments{"url=" + url.string(), "image_size=2", "index_dir=" + NewFolder().string()} + overrides, config));
  ASSIGN_OR_RETURN(const Collection collection,
                   Collection::Open(config, {.image_embed_dim = SampleSpec::kAsStored, .captions = true}));
  RETURN_IF_ERROR(collection.Check());
  const Layout& layout = *collection.layouts[0];
  std::set<std::string> captions;
  for (const Shard& shard : layout.Shards(split)) {
    RETURN_IF_ERROR(ScanRecords(layout, shard, 64, [&](const std::vector<Record>& records) -> absl::Status {
      ASSIGN_OR_RETURN(const Scanned scanned, Decode(records, layout.read_plan(), *collection.context, std::nullopt, 1));
      for (const SampleFacts& facts : scanned.facts) captions.insert(facts.caption);
      return absl::OkStatus();
    }));
  }
  return captions;
}

class IdentityTest : public RunTest {
 protected:
  IdentityTest() : RunTest("upsampler") {}

  absl::Status TrainOn(const std::string& url, const Arguments& more, const std::string& run = "run") const {
    const Arguments options = {"data.url=" + url, "data.index_dir=" + (root / "indexes").string(),
                               "validation.samples=0", "grid.pictures=0"};
    return TrainOnThreads(root / "tiny.textproto", root / run, options + more);
  }

  Finished Embed(const Path& url, const Path& out, const Arguments& more = {}) const {
    return Execute("embed",
                   Arguments{"--out", out, "data.url=" + url.string(), "data.index_dir=" + (root / "indexes").string(),
                             "encoder.clip=" + clip.string()} +
                       more);
  }

  // N.jpg with N.txt.
  static Path FolderOfImages(int count) {
    Path folder = NewFolder();
    const Members members = ShardSet(1, count).MembersOf(0);
    for (int i = 0; i < 2 * count; ++i)
      Put(folder / absl::StrCat(i / 2, i % 2 == 0 ? ".jpg" : ".txt"), members[i].second);
    return folder;
  }

  const Path clip = TinyClip();
};

TEST_F(IdentityTest, AResumeTakesACopyOfShardsAndNoEdit) {
  ASSERT_OK(TrainOn(data.data(), {"--max_steps=1"}));
  const Path copy = CopyOf(data.data());
  ASSERT_OK(TrainOn(copy, {"--max_steps=2", "--nproc=2"}));
  Edit(copy / "00001.tar", "picture 9", "spaniel 9");
  EXPECT_THAT(TrainOn(copy, {}), IsBadInput("has changed since step 2: 00001.tar has other contents"));
  Members members = data.MembersOf(1);
  members.resize(2);
  Put(copy / "00001.tar", EncodeTar(members));
  EXPECT_THAT(TrainOn(copy, {}), IsBadInput("00001.tar has 10,240 bytes, and had 20,480"));
  ASSERT_OK(TrainOn(copy, {"--amend", "--max_steps=5"}));
  EXPECT_THAT(Contents(root / "run/report.html"), testing::HasSubstr("00001.tar has 10,240 bytes"));
  EXPECT_OK(TrainOn(copy, {"--max_steps=6"}));
  fs::remove(copy / "00002.tar");
  EXPECT_THAT(TrainOn(copy, {}), IsBadInput("00002.tar is gone"));
}

TEST_F(IdentityTest, AResumeTakesACopyOfAFolderAndNoEdit) {
  const Path folder = FolderOfImages(12);
  ASSERT_OK(TrainOn(folder, {"--max_steps=1"}));
  const Path copy = CopyOf(folder);
  ASSERT_OK(TrainOn(copy, {"--max_steps=2"}));
  Edit(copy / "3.txt", "picture", "spaniel");
  EXPECT_THAT(TrainOn(copy, {}), AllOf(IsBadInput("images or captions were edited"), IsBadInput("3.txt")));
  Put(folder / "new.jpg", Contents(folder / "0.jpg"));
  EXPECT_THAT(TrainOn(folder, {}), IsBadInput("it has 13 images, and had 12"));
}

TEST_F(IdentityTest, ParquetFromAFolderAndFromTheHubGiveOneRun) {
  const Path repository = "dalle2/tests/testdata/parquet";
  WebServer hub;
  std::string tree;
  for (const std::string name : {"data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"}) {
    hub.Put("/datasets/a/b/resolve/main/" + name, Contents(repository / name));
    absl::StrAppendFormat(&tree, R"(%s{"type": "file", "path": "%s", "size": %d, "oid": "00"})",
                          tree.empty() ? "[" : ",", name, fs::file_size(repository / name));
  }
  hub.Put("/api/datasets/a/b/tree/main", R"([{"type": "directory", "path": "data", "size": 0, "oid": "00"}])");
  hub.Put("/api/datasets/a/b/tree/main/data", tree + "]");
  setenv("HF_ENDPOINT", hub.url().c_str(), 1);
  ASSERT_OK(TrainOn(repository, {"--max_steps=7"}, "whole"));
  ASSERT_OK(TrainOn("hf://datasets/a/b", {"--max_steps=2"}));
  ASSERT_OK(TrainOn(repository, {"--max_steps=4"}));
  ASSERT_OK(TrainOn("hf://datasets/a/b", {"--max_steps=7"}));
  EXPECT_TRUE(SameBits(SavedState(root / "run"), SavedState(root / "whole")));
}

TEST_F(IdentityTest, FourRanksStartOn2176ShardsWithinTheHubsLimit) {
  const std::string tar = Contents(data.tar(0));
  // A hub that lists its files, and a server that cannot. Each refuses all requests after the 3,000th.
  for (const bool lists : {true, false}) {
    WebServer hub;
    std::vector<std::string> entries;
    for (int shard = 0; shard < 2176; ++shard) {
      hub.Put(absl::StrFormat("/datasets/a/b/resolve/main/%04d.tar", shard), tar);
      entries.push_back(
          absl::StrFormat(R"({"type": "file", "path": "%04d.tar", "size": %d, "oid": "00"})", shard, tar.size()));
    }
    hub.Put("/api/datasets/a/b/tree/main", absl::StrCat("[", absl::StrJoin(entries, ","), "]"));
    hub.Intercept([count = std::make_shared<std::atomic<int>>(0)](const std::string&) {
      return ++*count > 3000 ? std::optional(WebServer::Response("429 Too Many Requests", "")) : std::nullopt;
    });
    setenv("HF_ENDPOINT", lists ? hub.url().c_str() : "http://127.0.0.1:1", 1);
    ASSERT_OK(TrainOn(
        hub.url() + "/datasets/a/b/resolve/main/{0000..2175}.tar",
        {"--nproc=4", "--max_steps=2", "train.global_batch_size=4", "validation.samples=4", "data.remote.retries=0"},
        lists ? "listed" : "asked"));
    EXPECT_LT(hub.requests().size(), (lists ? 0 : 2176) + 200);
  }
}

TEST_F(IdentityTest, EmbedRedoesWhatHasChangedAndAddsWhatIsNew) {
  const Path out = root / "rows";
  const std::string last_tar = Contents(data.tar(2));
  fs::remove(data.tar(2));
  ASSERT_THAT(Embed(data.data(), out), Ends(0, ""));
  const Path copy = CopyOf(data.data());
  Edit(copy / "00001.tar", "picture 9", "spaniel 9");
  const std::string keyed = "image_embeddings_url=" + out.string();
  EXPECT_THAT(CaptionsIn(copy, Split::kAll, {keyed}), IsBadInput("00001.tar has other contents"));
  EXPECT_OK(CaptionsIn(copy, Split::kAll, {keyed, "trust_embeddings=true"}));

  Put(copy / "00002.tar", last_tar);
  EXPECT_THAT(Embed(copy, out),
              AllOf(Ends(0, "img_emb_000001.npy"), Ends(0, "img_emb_000002.npy"), Not(Ends(0, "img_emb_000000.npy"))));
  EXPECT_THAT(CaptionsIn(out, Split::kAll).value(), AllOf(testing::SizeIs(21), Contains("spaniel 9")));
  EXPECT_OK(CaptionsIn(copy, Split::kAll, {keyed}));
  EXPECT_THAT(Embed(data.tar(0), out), Ends(2, "00001.tar, which data.url no longer has"));

  fs::remove(out / "img_emb/img_emb_000002.npy");
  EXPECT_THAT(CaptionsIn(out, Split::kAll), IsBadInput("`dalle2 embed` has not finished"));
}

TEST_F(IdentityTest, ANewShardDoesNotGetAnotherShardsRowsForItsKeys) {
  const std::string keyed = "image_embeddings_url=" + (root / "rows").string();
  ASSERT_THAT(Embed(data.data(), root / "rows"), Ends(0, ""));
  Put(data.tar(3), absl::StrReplaceAll(Contents(data.tar(0)), {{"picture", "spaniel"}}));
  EXPECT_THAT(CaptionsIn(data.data(), Split::kAll, {keyed}), IsBadInput("has no embeddings of 00003.tar"));
  EXPECT_THAT(CaptionsIn(data.data(), Split::kAll, {keyed, "skip_missing_shards=true"}).value(), testing::SizeIs(21));
}

TEST_F(IdentityTest, AResumeNoticesAnotherEncodersEmbeddings) {
  const Arguments stored = {
      "encoder.clip=", "decoder.unet.cond_on_text_encodings=false",
      "decoder.unet.text_embed_dim=", absl::StrCat("decoder.unet.image_embed_dim=", ShardSet::kEmbedDim),
      "data.image_embeddings_url=" + data.embeddings().string()};
  ASSERT_OK(TrainOn(data.data(), stored + Arguments{"--max_steps=1"}));
  Put(data.npy(0), Contents(data.npy(1)));
  EXPECT_THAT(TrainOn(data.data(), stored), IsBadInput("img_emb_00000.npy has other embeddings"));
}

TEST_F(IdentityTest, EvaluateChecksTheData) {
  ASSERT_OK(TrainOn(data.data(), {"--max_steps=1"}));
  fs::remove(data.tar(1));
  EXPECT_THAT(Execute("evaluate", {"--checkpoint", root / "run", "--metrics=none", "data.skip_missing_shards=true",
                                   "validation.samples=2"}),
              AllOf(Ends(0, "00001.tar is missing"), Ends(0, "is not the data that the checkpoint was trained on")));
}

TEST_F(IdentityTest, EmbedReplacesItsFilesThatAreMissingOrCutShort) {
  ASSERT_THAT(Embed(data.data(), root / "rows"), Ends(0, ""));
  const Path copy = CopyOf(root / "rows");
  fs::remove(copy / "text_emb/text_emb_000000.npy");
  fs::resize_file(copy / "img_emb/img_emb_000001.npy", 200);
  fs::resize_file(copy / "metadata/metadata_000002.parquet", 200);
  ASSERT_THAT(Embed(data.data(), copy), Ends(0, "3 of its 3 parts"));
  EXPECT_THAT(Process({"diff", "-r", root / "rows", copy}).Wait(), Ends(0, ""));
}

TEST_F(IdentityTest, APriorOnStoredTextEmbeddingsWarnsOfMissingCaptions) {
  const Path folder = FolderOfImages(12);
  fs::remove(folder / "3.txt");
  ASSERT_THAT(Embed(folder, root / "rows"), Ends(0, ""));
  Put(root / "prior.textproto", R"(prior { net { dim: 8 depth: 1 max_text_len: 0 } condition_on_text_encodings: false }
      train { global_batch_size: 2 steps: 1 } validation { samples: 0 })");
  EXPECT_THAT(Execute("train", {"--config", root / "prior.textproto", "--output_dir", root / "prior",
                                "data.url=" + (root / "rows").string()}),
              Ends(0, "1 of the first 12 rows"));
}

TEST_F(IdentityTest, EmbedRedoesOnlyAFoldersChangedParts) {
  const Path folder = FolderOfImages(130);
  ASSERT_THAT(Embed(folder, root / "rows"), Ends(0, "(2 of 2)"));
  Put(folder / "new.jpg", Contents(folder / "0.jpg"));
  Put(folder / "new.txt", "spaniel");
  EXPECT_THAT(Embed(folder, root / "rows"), Ends(0, "1 of its 2 parts"));
  EXPECT_THAT(CaptionsIn(root / "rows", Split::kAll).value(), AllOf(testing::SizeIs(131), Contains("spaniel")));
}

TEST_F(IdentityTest, EmbeddingsHaveTheSplitsOfTheirImages) {
  for (const Path& images :
       {data.data(), ShardSet(108, 1).data(), FolderOfImages(30), Path("dalle2/tests/testdata/parquet")}) {
    const Path out = NewFolder();
    ASSERT_THAT(Embed(images, out), Ends(0, ""));
    for (const Split split : {Split::kTrain, Split::kVal, Split::kTest})
      EXPECT_EQ(CaptionsIn(out, split).value(), CaptionsIn(images, split).value()) << images;
    EXPECT_THAT(CaptionsIn(out, Split::kVal).value(), Not(IsEmpty())) << images;
  }
}

// testdata/embed has two shards, and what `embed` made of them in each format. Every later build must open those.
TEST_F(IdentityTest, StoredFormatsAreReadAndBroughtUpToDate) {
  for (const char* format : {"format_1", "format_2"}) {
    const Path shards = CopyOf("dalle2/tests/testdata/embed/shards");
    const Path out = CopyOf(Path("dalle2/tests/testdata/embed") / format);
    EXPECT_EQ(CaptionsIn(out, Split::kAll).value(), CaptionsIn(shards, Split::kAll).value());
    EXPECT_OK(CaptionsIn(shards, Split::kAll, {"image_embeddings_url=" + out.string()}));
    const std::set<std::string> trained_on = CaptionsIn(out, Split::kTrain).value();
    EXPECT_THAT(Embed(shards, out), AllOf(Ends(0, "done"), Not(Ends(0, "Wrote")))) << format;
    // A stored run's splits must not change by that.
    EXPECT_EQ(CaptionsIn(out, Split::kTrain).value(), trained_on) << format;
    EXPECT_THAT(Embed(shards, out, {"data.order_version=2"}), AllOf(Ends(0, "done"), Not(Ends(0, "Wrote")))) << format;
    EXPECT_EQ(CaptionsIn(out, Split::kTrain).value(), CaptionsIn(shards, Split::kTrain).value());
  }
}

TEST_F(IdentityTest, ShardsThatAreNotAllPackedSaySo) {
  const Path out = root / "packed";
  const std::string failing =
      absl::StrCat("pipe:f=", (data.data() / "{00000..00002}.tar").string(), "; [[ $f != *2.tar ]] && cat $f");
  const Arguments pack = {"shards", "--shard_size=4", "--out", out, "data.remote.retries=0"};
  ASSERT_THAT(Execute("convert", pack + Arguments{"data.url=" + failing}), Ends(1, ""));
  EXPECT_THAT(CaptionsIn(out, Split::kAll), IsBadInput("`dalle2 convert shards` has not finished"));
  ASSERT_THAT(Execute("convert", pack + Arguments{"data.url=" + data.data().string()}), Ends(0, "Packed 21"));
  EXPECT_THAT(CaptionsIn(out, Split::kAll).value(), testing::SizeIs(21));
}

TEST_F(IdentityTest, TooManySkipsStopARunAtOneStepOnAnyRanksAndAcrossResumes) {
  Members members = data.MembersOf(1);
  for (size_t i = 2; i < members.size(); i += 2) members[i].second = "<html>";
  Put(data.tar(1), EncodeTar(members));
  const Arguments options = {"train.steps=100", "train.global_batch_size=60", "data.splits={train: 1 val: 0 test: 0}"};
  // A batch is four epochs, which read 84 samples and skip 24. The twelfth passes a thousand.
  const auto stops = AllOf(IsBadInput("288 of the 1,008 samples"), IsBadInput("raise data.max_skipped_share"));
  EXPECT_THAT(TrainOn(data.data(), options, "whole"), stops);
  ASSERT_OK(TrainOn(data.data(), options + Arguments{"--max_steps=6", "--nproc=3"}));
  EXPECT_THAT(TrainOn(data.data(), options + Arguments{"--nproc=2"}), stops);
  for (const char* run : {"whole", "run"}) EXPECT_TRUE(Exists(root / run / "checkpoints/step_11"));
  EXPECT_OK(TrainOn(data.data(), options + Arguments{"data.max_skipped_share=0.9", "--max_steps=12"}));
}

}  // namespace
}  // namespace dalle2
