// Data as people really have it, through `inspect`. Sample i is the flat colour i with the caption "image i", so a
// wrong pair shows.

#include <array>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Captions = std::map<int, std::string>;

class InspectTest : public testing::Test {
 protected:
  std::string Picture(int i) const { return set.MembersOf(i / 8)[2 * (i % 8)].second; }

  // Eight samples. # stands for the number.
  void WriteFolder(const std::string& picture = "#.jpg", const std::string& caption = "#.txt") const {
    for (int i = 0; i < 8; ++i) {
      Put(folder / absl::StrReplaceAll(picture, {{"#", absl::StrCat(i)}}), Picture(i));
      if (!caption.empty())
        Put(folder / absl::StrReplaceAll(caption, {{"#", absl::StrCat(i)}}), absl::StrCat("picture ", i, "\n"));
    }
  }

  Finished Inspect(const Arguments& more = {}) const {
    return Execute(
        "inspect",
        Arguments{"--json", "--dump", root / "dump", "data.url=" + folder.string(), "data.image_size=16"} + more,
        {{"XDG_CACHE_HOME", root / "cache"}});
  }

  // The captions are "image i", but for `others`.
  nlohmann::json Expect(size_t samples, const std::string& mention = "", const Captions& others = {},
                        const Arguments& more = {}) const {
    const Finished finished = Inspect(more);
    EXPECT_THAT(finished, Ends(0, mention));
    if (finished.status != 0) return {};
    std::set<int> seen;
    for (int n = 0; Exists(root / absl::StrCat("dump/", n, ".png")); ++n) {
      const std::string stem = root / absl::StrCat("dump/", n);
      const int i = ShardSet::SampleOf(&DecodeImage(Contents(stem + ".png"))->pixels[3 * (8 * 16 + 4)]);
      seen.insert(i);
      EXPECT_EQ(Contents(stem + ".txt"), (others.contains(i) ? others.at(i) : absl::StrCat("picture ", i)) + "\n");
      if (Exists(stem + ".npy")) EXPECT_EQ(LoadNpy(stem + ".npy").argmax().item<int>(), i);
    }
    nlohmann::json report = nlohmann::json::parse(finished.output.substr(finished.output.find("{\n")));
    EXPECT_EQ(seen.size(), samples) << finished.output;
    EXPECT_EQ(report["samples"], samples);
    return report;
  }

  const ShardSet set{3, 8};
  const Path root = NewFolder();
  const Path folder = root / "data";
};

class ShardsTest : public InspectTest {
 protected:
  ShardsTest() {
    Put(root / "config.json",
        absl::Substitute(R"({"decoder": {"unets": [{"dim": 16, "image_embed_dim": 216}], "image_sizes": [16]},
        "data": {"webdataset_base_url": "", "img_embeddings_url": "$0", "preprocessing": {"RandomResizedCrop": {"scale": [0.75, 1.0]}}}})",
                         set.embeddings().string()));
  }

  void ExpectShards(size_t samples, const std::string& mention = "") const {
    Expect(samples, mention, {}, options);
    EXPECT_TRUE(Exists(root / "dump/0.npy"));
  }

  const Arguments options = {"--config", root / "config.json",
                             "data.url=" + (set.data() / "{00000..00002}.tar").string()};
  Members members = set.MembersOf(1);
};

TEST_F(ShardsTest, SoundOrCompressedUnderAnyName) {
  ExpectShards(24);
  ASSERT_THAT(Process({"sh", "-c", R"(gzip "$0" && mv "$0.gz" "$0")", set.tar(1)}).Wait(), Ends(0, ""));
  ExpectShards(24);
}

TEST_F(ShardsTest, RowsOutOfOrderWithGaps) {
  std::ranges::rotate(members, members.begin() + 6);
  members.resize(12);
  Put(set.tar(1), EncodeTar(members));
  ExpectShards(22);
}

TEST_F(ShardsTest, ATarThatIsCutEmptyOrMissing) {
  const std::string bytes = Contents(set.tar(1));
  const size_t fifth = bytes.find("000010004.jpg");
  for (const size_t size : {fifth + 700, fifth, bytes.find("000010004.txt"), size_t{0}}) {
    Put(set.tar(1), bytes.substr(0, size));
    ExpectShards(size == 0 ? 16 : 20, "00001.tar");
  }
  std::filesystem::remove(set.tar(1));
  EXPECT_THAT(Inspect(options), Ends(2, "00001.tar is missing"));
}

TEST_F(ShardsTest, AJpgThatHoldsSomethingElse) {
  members[0].second = EncodePng(DecodeImage(members[0].second).value());
  members[6].second = "<html><body>403 Forbidden</body></html>";
  members[8].second.resize(200);
  members[11].second.assign(100000, 'a');
  Put(set.tar(1), EncodeTar(members));
  const nlohmann::json report = Expect(21, "000010003", {}, options);
  EXPECT_EQ(report["skipped"], nlohmann::json({{"unreadable pictures", 2}, {"oversized files", 1}}));
  EXPECT_EQ(report["formats"], nlohmann::json({{"jpg", 20}, {"png", 1}}));
}

TEST_F(ShardsTest, EmbeddingsThatAreWideCutOrMissing) {
  const std::vector<float> floats = set.EmbeddingsOf(1);
  std::vector<double> values(floats.begin(), floats.end());
  values[2 * ShardSet::kEmbedDim + 10] = 0;
  values[5 * ShardSet::kEmbedDim] = NAN;
  const std::string bytes = EncodeNpyHeader(std::array<int64_t, 2>{8, ShardSet::kEmbedDim}, 8)
                                .append(reinterpret_cast<const char*>(values.data()), 8 * values.size());
  Put(set.npy(1), bytes);
  ExpectShards(22);
  Put(set.npy(1), bytes.substr(0, bytes.size() - 3 * 8 * ShardSet::kEmbedDim));
  ExpectShards(20, "img_emb_00001.npy");
  std::filesystem::remove(set.npy(1));
  EXPECT_THAT(Inspect(options), Ends(2, "img_emb_00001.npy is missing"));
}

TEST_F(ShardsTest, MembersAreChosenByExtension) {
  Put(folder / "a.tar", EncodeTar({{"a.left.jpg", Picture(0)},
                                   {"a.right.jpg", Picture(1)},
                                   {"a.json", R"({"Caption": "picture 1", "alt": "other", "score": NaN})"}}));
  Expect(1, "", {}, {"data.picture_extension=right.jpg"});
  Expect(1, "", {{0, "other"}}, {"data.picture_extension=left.jpg", "data.captions.column=alt"});
  EXPECT_THAT(Inspect(), Ends(2, "data.picture_extension"));
}

TEST_F(InspectTest, CaptionsAreFoundWhereverTheyAre) {
  for (const auto& [picture, caption] : {std::pair{"#.jpg", "#.txt"},
                                         {"imgs/#.jpg", "tags/#.txt"},
                                         {"set #/photo.JPEG", "set #/photo.TXT"},
                                         {"imgs/#/a.png", "tags/#/a.txt"},
                                         {"a/b/#.webp", "c/#.caption"},
                                         {"v1.#.jpg", "v1.#.jpg.txt"},
                                         {"$(touch ran) '#.jpg", "$(touch ran) '#.txt"}}) {
    SCOPED_TRACE(picture);
    ASSERT_OK(RemoveTree(folder));
    WriteFolder(picture, caption);
    EXPECT_EQ(Expect(8)["captioned"], 8);
  }
}

TEST_F(InspectTest, ACaptionIsNeverGivenToAnotherPictureOfItsName) {
  for (int i = 0; i < 3; ++i) Put(folder / absl::StrCat(i, "/a.jpg"), Picture(i));
  Put(folder / "0/a.txt", "picture 0");
  Put(folder / "notes/a.txt", "of neither");
  EXPECT_EQ(Expect(3, "", {{1, ""}, {2, ""}})["captioned"], 1);
}

TEST_F(InspectTest, CopiedFromAMacWithLinks) {
  WriteFolder();
  for (const char* name : {"._0.jpg", "._0.txt", ".DS_Store", "__MACOSX/._1.jpg", ".thumbnails/0.jpg"})
    Put(folder / name, "\5\x16\7");
  std::filesystem::create_directory_symlink(".", folder / "loop");
  EXPECT_TRUE(Expect(8)["skipped"].empty());
  std::filesystem::create_symlink("nowhere", folder / "broken.jpg");
  Expect(8, "broken.jpg");
}

TEST_F(InspectTest, CaptionsTypedOnWindows) {
  WriteFolder();
  Put(folder / "0.txt", "\xEF\xBB\xBFpicture 0\r\n\r\n");
  Put(folder / "1.txt", "caf\xE9 1\r\n");
  Put(folder / "2.txt", std::string("\xFF\xFEo\0k\0\r\0\n\0", 10));
  const nlohmann::json report =
      Expect(8, "1.txt has bytes that are not UTF-8. Set data.captions.encoding", {{1, "caf\uFFFD 1"}, {2, "ok"}});
  EXPECT_EQ(report["undecodable_captions"], 1);
}

TEST_F(InspectTest, ABadByteInATableSpoilsOneCharacterAndIsReportedEachTime) {
  WriteFolder("#.jpg", "");
  std::string table = "file_name,text\n0.jpg,caf\xE9\n1.jpg,猫\n";
  for (int i = 2; i < 8; ++i) absl::StrAppend(&table, i, ".jpg,picture ", i, "\n");
  Put(folder / "metadata.csv", table);
  for (int run = 0; run < 2; ++run)
    Expect(8, "metadata.csv has bytes that are not UTF-8", {{0, "caf\uFFFD"}, {1, "猫"}});
  const nlohmann::json report = Expect(8, "", {{0, "café"}, {1, "çŒ«"}}, {"data.captions.encoding=windows-1252"});
  EXPECT_FALSE(report.contains("undecodable_captions"));
}

TEST_F(InspectTest, TablesAsPeopleAndSpreadsheetsSaveThem) {
  WriteFolder("sub/#.jpg", "");
  const auto table = [](const std::string& top, const std::string& row, const std::string& bottom = "") {
    std::string text = top;
    for (int i = 0; i < 8; ++i) text += absl::StrReplaceAll(row, {{"#", absl::StrCat(i)}});
    return text + bottom;
  };
  const std::vector<std::pair<std::string, std::string>> tables = {
      {"metadata.csv", table("\xEF\xBB\xBF"
                             "File_Name;Text\r\n",
                             "sub/#.jpg;picture #\r\n", ";\r\n")},
      {"metadata.csv", table("sep=,\n,caption, file name,\n", "#, \"picture\n#\" , sub\\#.jpg\n")},
      {"Metadata.CSV", table("file_name\tprompt\r", "./sub/#.jpg\tpicture #\r")},
      {"metadata.jsonl", table("", "{\"file_name\": \"sub/#.jpg\", \"text\": \"picture #\", \"x\": NaN}\r\n\r\n")},
      {"metadata.jsonl",
       table("[", R"({"file_name": "sub/#.jpg", "caption": ["picture #"]},)", R"({"file_name": "gone.jpg"}])")}};
  for (const auto& [name, text] : tables) {
    SCOPED_TRACE(text);
    Put(folder / name, text);
    Expect(8, absl::StrContains(text, "gone") ? "'gone.jpg' in metadata.jsonl" : "");
    std::filesystem::remove(folder / name);
  }
  const std::vector<std::array<std::string, 3>> faults = {
      {"csv", "file_name,text\nsub/0.jpg,a\nsub/1.jpg,red, round\n", "line 3 has 3 cells"},
      {"csv", "file_name,text\nsub/0.jpg,\"a\nsub/1.jpg,b\n", "line 2: a quote is never closed"},
      {"csv", "file_name,alt\nsub/0.jpg,a\n", "data.captions.column"},
      {"csv", "sub/0.jpg,a\n", "names the columns"},
      {"csv", "file_name,text\n0,a\n", "with its extension"},
      {"jsonl", "{\"file_name\": \"sub/0.jpg\", \"text\": \"a\"}\n{'file_name'\n", "line 2: it is not valid JSON"},
      {"jsonl", std::string(100000, '{'), "nests more than"}};
  for (const auto& [extension, text, message] : faults) {
    Put(folder / ("metadata." + extension), text);
    EXPECT_THAT(Inspect(), AllOf(Ends(2, message), Ends(2, "metadata." + extension)));
    std::filesystem::remove(folder / ("metadata." + extension));
  }
}

TEST_F(InspectTest, APictureThatIsTooLarge) {
  WriteFolder();
  std::string png = EncodePng(DecodeImage(Picture(8)).value());
  Put(folder / "8.png", png.replace(16, 8, std::string("\0\1\x86\xA0\0\1\x86\xA0", 8)));
  EXPECT_THAT(Expect(8)["skipped_names"]["oversized pictures"][0].get<std::string>(),
              AllOf(HasSubstr("8.png"), HasSubstr("100000x100000")));
}

TEST_F(InspectTest, TheIndexIsKeptOutsideAndNoticesChanges) {
  WriteFolder("a/#.jpg", "a/#.txt");
  const auto settle = [] { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
  settle();
  Expect(8);
  const Path index = root / "cache/dalle2/indexes" / ListFolder(root / "cache/dalle2/indexes")->at(0);
  const auto written = std::filesystem::last_write_time(index);
  Put(folder / "a/3.txt", "edited");
  Expect(8, "", {{3, "edited"}});
  EXPECT_EQ(std::filesystem::last_write_time(index), written);
  std::filesystem::remove(folder / "a/3.jpg");
  settle();
  EXPECT_TRUE(Expect(7)["skipped"].empty());
  Put(index, Contents(index).replace(100, 8, "damaged!"));
  Expect(7);
  Expect(7, "cannot be kept", {}, {"data.index_dir=/proc/none"});
  EXPECT_EQ(ListFolder(folder).value(), Arguments{"a"});
  EXPECT_THAT(Inspect({"--dump", folder / "a"}), Ends(2, "holds other files"));
}

TEST_F(InspectTest, PackedShardsHoldTheSameSamples) {
  WriteFolder();
  Put(folder / "bad.jpg", Picture(9).substr(0, 400));
  const Arguments pack = {"shards",
                          "--out",
                          root / "shards",
                          "--shard_size=3",
                          "--resize=5",
                          "data.url=" + folder.string(),
                          "data.index_dir=" + root.string()};
  ASSERT_THAT(Execute("convert", pack), AllOf(Ends(0, "Packed 8 samples"), Ends(0, "bad.jpg")));
  EXPECT_EQ(ListFolder(root / "shards").value(), (Arguments{"00000.tar", "00001.tar", "00002.tar"}));
  EXPECT_EQ(Expect(8, "", {}, {"data.url=" + (root / "shards").string()})["shorter_side"]["most"], 5);
  EXPECT_THAT(Execute("convert", pack), Ends(2, "new or empty"));
}

// tools/peer/record_rows.py wrote it with NumPy and pyarrow. Row i has the embedding (i, 1, 0, 0).
TEST_F(InspectTest, RowsThatOthersWrote) {
  const Finished finished = Inspect({"data.url=dalle2/tests/testdata/rows"});
  ASSERT_THAT(finished, AllOf(Ends(0, "\"samples\": 300"), Ends(0, "\"captioned\": 299")));
  for (const int n : {0, 21, 39, 40, 63}) {
    EXPECT_EQ(LoadNpy(root / absl::StrCat("dump/", n, ".npy"))[0].item<float>(), n);
    EXPECT_EQ(Contents(root / absl::StrCat("dump/", n, ".txt")), n == 21 ? "\n" : absl::StrCat("café ", n, "\n"));
  }
}

}  // namespace
}  // namespace dalle2
