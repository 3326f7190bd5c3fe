#include "dalle2/checkpoint/checkpoint.h"

#include "dalle2/checkpoint/history.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

// One tensor of [2, 5] in two files, as two ranks that each held a part would write it.
class PiecesTest : public testing::Test {
 protected:
  void SetUp() override {
    manifest = WriteTensors(folder, "b.safetensors", {{"w", {2, 5}, 3, whole.flatten().slice(0, 3)}}).value();
    *manifest.mutable_tensors(0)->add_pieces() =
        WriteTensors(folder, "a.safetensors", {{"w", {2, 5}, 0, whole.flatten().slice(0, 0, 3)}})->tensors(0).pieces(0);
    ASSERT_OK(WriteManifest(folder, manifest));
  }

  absl::Status ReadInto(const at::Tensor& tensor) const {
    ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
    return reader.ReadInto({{"w", tensor}});
  }

  const Path folder = NewFolder();
  const at::Tensor whole = at::arange(10, at::kFloat).view({2, 5});
  Manifest manifest;
};

TEST_F(PiecesTest, AreJoined) {
  const at::Tensor read = at::zeros({5, 2}).t();
  ASSERT_OK(ReadInto(read));
  EXPECT_TRUE(at::equal(read, whole));
  EXPECT_THAT(ReadInto(at::zeros({5, 2})), IsBadInput("has no w of shape [5, 2]"));
}

TEST_F(PiecesTest, GiveAnyRange) {
  ASSERT_OK_AND_ASSIGN(CheckpointReader reader, CheckpointReader::Open(folder));
  for (int64_t begin = 0; begin < 10; ++begin) {
    for (int64_t end = begin + 1; end <= 10; ++end) {
      const at::Tensor read = at::empty({end - begin});
      ASSERT_OK(reader.ReadPieces({{"w", {2, 5}, begin, read}}));
      EXPECT_TRUE(at::equal(read, at::arange(begin, end, at::kFloat)));
    }
  }
}

TEST_F(PiecesTest, MustCoverTheTensor) {
  manifest.mutable_tensors(0)->mutable_pieces()->RemoveLast();
  ASSERT_OK(WriteManifest(folder, manifest));
  EXPECT_THAT(ReadInto(at::zeros({2, 5})), IsBadInput("do not make up w"));
}

TEST_F(PiecesTest, NoCutOrFlippedByteGivesWrongValues) {
  for (const char* name : {"manifest.textproto", "b.safetensors"}) {
    const std::string sound = Contents(folder / name);
    for (size_t i = 0; i < sound.size(); ++i) {
      Put(folder / name, sound.substr(0, i));
      EXPECT_TRUE(absl::IsDataLoss(ReadInto(at::zeros({2, 5})))) << name << " cut at " << i;
      std::string flipped = sound;
      flipped[i] ^= 1;
      Put(folder / name, flipped);
      // A change to what is never read, such as the shape in the file's own header, is harmless.
      const at::Tensor read = at::zeros({2, 5});
      const absl::Status status = ReadInto(read);
      EXPECT_TRUE(status.ok() ? at::equal(read, whole) : absl::IsDataLoss(status))
          << name << " flipped at " << i << status;
    }
    Put(folder / name, sound);
  }
}

TEST(WriteTest, RefusesValuesThatAreNotFinite) {
  EXPECT_THAT(WriteTensors(NewFolder(), "a.safetensors", AsPieces({{"w", at::ones({3}) / 0}})).status().message(),
              testing::HasSubstr("w is no longer finite"));
}

TEST(HistoryTest, ASaveDoesNotBringBackARunsFolder) {
  const Path run = NewFolder() / "moved";
  EXPECT_FALSE(CheckpointHistory(run).Begin().ok());
  EXPECT_FALSE(Exists(run));
}

}  // namespace
}  // namespace dalle2
