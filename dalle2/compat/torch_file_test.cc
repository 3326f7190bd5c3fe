// tools/peer/record_torch_files.py wrote the files with torch.save.

#include "dalle2/compat/torch_file.h"

#include "dalle2/compat/weights_file.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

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

TEST(TorchFileTest, SaysWhatAnotherFileIs) {
  EXPECT_THAT(TorchFile::Open(Sample("safetensors.bin")), IsBadInput("is a safetensors file"));
  const Path file = NewFolder() / "a.pt";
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
