// Seeded properties of the readers: what was written is read back, and damage gives an error and no crash.

#include <array>
#include <numeric>
#include <random>
#include <set>

#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/safetensors.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/fuzz_targets.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

class PropertyTest : public testing::Test {
 protected:
  size_t Below(size_t end) { return random_() % end; }

  std::string Bytes(size_t size) {
    std::string bytes(size, 0);
    for (char& byte : bytes) byte = static_cast<char>(random_());
    return bytes;
  }

  std::string Damaged(std::string bytes) {
    for (size_t faults = 1 + Below(3); faults > 0 && !bytes.empty(); --faults) {
      const size_t at = Below(Below(2) == 0 ? std::min<size_t>(bytes.size(), 160) : bytes.size());
      const std::array<std::string, 5> insertions = {Bytes(1), "", "-", "99999999999", "\xFF\xFF\xFF\x7F"};
      const std::string& inserted = insertions[Below(insertions.size())];
      bytes.replace(at, std::array{inserted.size(), Below(4), bytes.size()}[Below(20) / 9], inserted);
    }
    return bytes;
  }

 private:
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(PropertyTest, ATarCutAnywhereGivesItsFirstMembersAndThenAnError) {
  const Path path = NewFolder() / "a.tar";
  for (int round = 0; round < 300; ++round) {
    std::vector<std::pair<std::string, std::string>> members(Below(5));
    for (auto& [name, contents] : members)
      std::tie(name, contents) = std::pair(std::string(1 + Below(200), 'a'), Bytes(Below(1500)));
    const std::string whole = EncodeTar(members);
    const bool cut = round % 2 == 1;
    Put(path, whole.substr(0, cut ? Below(whole.size()) : whole.size()));
    auto reader = TarReader::Open(Storage().Open(Url(path)).value());
    absl::Status status = reader.status();
    size_t count = 0;
    while (status.ok()) {
      const auto name = (*reader)->Next();
      if (name.ok() && !*name) break;
      const absl::StatusOr<std::string> contents = name.ok() ? (*reader)->Read(2000) : name.status();
      status = contents.status();
      if (status.ok()) ASSERT_EQ(std::pair(**name, *contents), members.at(count++));
    }
    ASSERT_TRUE(status.ok() ? count == members.size() : cut && absl::IsDataLoss(status)) << round << " " << status;
  }
}

TEST_F(PropertyTest, ArraysOfAnyShapeComeBack) {
  const Path path = NewFolder() / "a.safetensors";
  for (int round = 0; round < 300; ++round) {
    std::vector<int64_t> shape(Below(5));
    for (int64_t& size : shape) size = static_cast<int64_t>(Below(5));
    std::vector<float> values(std::accumulate(shape.begin(), shape.end(), 1, std::multiplies<>()));
    for (float& value : values) value = static_cast<float>(Below(2000)) / 7 - 100;
    ASSERT_OK_AND_ASSIGN(const NpyArray array, DecodeNpy(EncodeNpy(shape, values)));
    ASSERT_EQ(std::pair(array.shape, array.values), std::pair(shape, values));

    const std::string bytes = Bytes(4 * values.size());
    ASSERT_OK(
        CreateSafetensors(path, {{"a\"", "U8", {3}, 3}, {"b", "F32", shape, std::ssize(bytes)}})->Write("abc" + bytes));
    ASSERT_OK_AND_ASSIGN(const SafetensorsFile file, OpenSafetensors(path));
    ASSERT_EQ(file.entries.at("b").shape, shape);
    ASSERT_EQ(Contents(path).substr(file.entries.at("b").offset), bytes);
  }
}

TEST_F(PropertyTest, NoDamageCrashesAReader) {
  const std::vector<std::string> names = ListFolder("dalle2/io/testdata").value();
  std::set<std::string> tried;
  for (const std::string& name : names) {
    const std::string extension = Path(name).extension().string().substr(1);
    const std::string target = FuzzTargets().contains(extension) ? extension : "picture";
    const std::string sound = Contents("dalle2/io/testdata/" + name);
    for (int round = 0; round < 1500; ++round) FuzzTargets().at(target)(Damaged(sound));
    tried.insert(target);
  }
  EXPECT_EQ(tried.size(), FuzzTargets().size());
}

}  // namespace
}  // namespace dalle2
