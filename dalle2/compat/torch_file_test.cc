// tools/peer/record_torch_files.py wrote the files with torch.save.

#include "dalle2/compat/torch_file.h"

#include "absl/strings/str_replace.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Path Sample(const std::string& name) { return "dalle2/compat/testdata/" + name; }

int64_t BytesReadSoFar() { return std::stoll(Contents("/proc/self/io").substr(std::string_view("rchar:").size())); }

TEST(TorchFileTest, ReadsFilesAsPeopleSaveThem) {
  for (const char* name : {"no_crc.pt", "legacy_protocol_4.pt", "ddp.pt", "deepspeed.pt", "safetensors.bin"}) {
    ASSERT_OK_AND_ASSIGN(const TensorMap weights, ReadWeightsFile(Sample(name)));
    ASSERT_EQ(weights.size(), 2) << name;
    EXPECT_TRUE(at::equal(weights.at("a.weight"), at::arange(6.0).view({2, 3}))) << name;
    EXPECT_TRUE(at::equal(weights.at("a.bias"), at::arange(2.0))) << name;
  }
}

TEST(TorchFileTest, FindsTheModelInItsWrappers) {
  for (const char* name : {"compiled.pt", "tutorial.pt", "no_version.pt", "lightning.pt", "nested.pt", "with_ema.pt",
                           "trainer.pt", "bf16.safetensors"}) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const TorchFile file, TorchFile::Open(Sample(name)));
    const Pickled& model = file.root()["model"].entries.empty() ? file.root() : file.root()["model"];
    ASSERT_OK_AND_ASSIGN(const TensorMap weights, WeightsIn(file, model));
    ASSERT_EQ(weights.size(), 2);
    EXPECT_TRUE(at::equal(weights.at("unets.0.null_text_embed"), at::arange(6.0).view({2, 3})));
    EXPECT_TRUE(at::equal(weights.at("unets.0.bias"), at::arange(2.0)));
    EXPECT_THAT(TorchFile::Shape(model["unets.0.null_text_embed"]), ElementsAre(2, 3));
  }
}

TEST(TorchFileTest, KeepsWhatDescribesTheModelAndNamesTheRest) {
  EXPECT_EQ(TorchFile::Open(Sample("nested.pt"))->root()["version"].text, "1.1.0");
  ASSERT_OK_AND_ASSIGN(const TorchFile exported, TorchFile::Open(Sample("bf16.safetensors")));
  EXPECT_EQ(exported.root()["version"].text, "1.1.0");
  EXPECT_EQ(exported.root()["config"].text, R"({"decoder": {}})");

  ASSERT_OK_AND_ASSIGN(const TorchFile trainer, TorchFile::Open(Sample("trainer.pt")));
  EXPECT_TRUE(at::equal(trainer.Tensor(trainer.root()["ema"]["0.ema_model.bias"]).value(), at::arange(2.0) * 2));
  EXPECT_EQ(trainer.Tensor(trainer.root()["steps"])->item<int64_t>(), 7);

  EXPECT_THAT(TorchFile::Open(Sample("tutorial.pt"))->notes(),
              ElementsAre(HasSubstr("not read: epoch, optimizer_state_dict, loss.")));
  EXPECT_THAT(TorchFile::Open(Sample("with_ema.pt"))->notes(), ElementsAre(HasSubstr("not read: ema_state_dict.")));
}

TEST(TorchFileTest, NamesTheKeysOfAnAmbiguousWrapper) {
  EXPECT_THAT(TorchFile::Open(Sample("two_dicts.pt")), IsBadInput("under ['teacher'] and ['student']"));
  EXPECT_THAT(TorchFile::Open(Sample("two_models.pt")), IsBadInput("start with 'student.' and 'teacher.'"));
  EXPECT_THAT(TorchFile::Open(Sample("zero_3.pt")), IsBadInput("zero_to_fp32.py"));
}

TEST(TorchFileTest, SaysWhatAnotherFileIs) {
  const Path file = NewFolder() / "a.pt";
  Put(file, "version https://git-lfs.github.com/spec/v1");
  EXPECT_THAT(TorchFile::Open(file), IsBadInput("is a Git LFS pointer"));
  const std::string safetensors = Contents(Sample("safetensors.bin"));
  Put(file, safetensors.substr(0, safetensors.size() - 1));
  EXPECT_THAT(TorchFile::Open(file), IsBadInput("is cut short"));
  Put(file, absl::StrReplaceAll(safetensors, {{"[2,3]", "[3,3]"}}));
  EXPECT_THAT(TorchFile::Open(file), IsBadInput("a.weight does not fit its shape"));
  Put(file, Contents(Sample("ddp.pt")).substr(0, 500));
  EXPECT_THAT(TorchFile::Open(file), IsBadInput("not a whole zip archive"));
}

TEST(TorchFileTest, ReadsOnlyTheTensorsThatAreWanted) {
  const Path folder = NewFolder();
  Put(folder / "pytorch_model.bin", Contents(Sample("large.pt")));
  const int64_t before = BytesReadSoFar();
  ASSERT_OK_AND_ASSIGN(const TensorMap weights,
                       ReadModelFolder(folder, [](std::string_view name) { return name == "small"; }));
  EXPECT_EQ(weights.size(), 1);
  // The search for the archive's index reads its last 64 KiB.
  EXPECT_LT(BytesReadSoFar() - before, std::filesystem::file_size(folder / "pytorch_model.bin") / 2);
}

}  // namespace
}  // namespace dalle2
