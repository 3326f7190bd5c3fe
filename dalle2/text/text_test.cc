#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/text/clip_tokenizer.h"
#include "dalle2/text/encoding.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using namespace std::string_view_literals;  // NOLINT(google-build-using-namespace)

// tools/peer/record_clip.py wrote each caption with open_clip's ids between the start and the end token.
TEST(TokenizerTest, GivesOpenClipsIds) {
  const std::string text = Contents("dalle2/text/testdata/clip_tokens.jsonl");
  int captions = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const nlohmann::json row = nlohmann::json::parse(line);
    std::vector<int64_t> expected = row[1];
    expected.insert(expected.begin(), 49406);
    expected.push_back(49407);
    expected.resize(77);
    std::vector<int64_t> ids(77, -1);
    ClipTokenizer::BuiltIn().Encode(row[0].get<std::string>(), ids);
    EXPECT_TRUE(ids == expected) << line << " gave " << absl::StrJoin(ids.begin(), ids.begin() + 20, ",");
    ++captions;
  }
  EXPECT_EQ(captions, 3001);
}

TEST(TokenizerTest, ACaptionCannotEndItselfAndAnyBytesAreText) {
  for (const std::string& caption :
       {std::string("a <|endoftext|> <end_of_text> b"), std::string("\xFF\xC3\0x"sv), std::string(60000, 'a')}) {
    std::vector<int64_t> ids(40);
    EXPECT_EQ(ClipTokenizer::BuiltIn().Encode(caption, ids), caption.size() < 100);
    EXPECT_EQ(std::ranges::count(ids, 49407), 1);
  }
}

TEST(EncodingTest, ReadsUtf8OrWhatAByteOrderMarkNames) {
  for (const std::string_view bytes :
       {"caf\xC3\xA9"sv, "\xEF\xBB\xBF\x63\x61\x66\xC3\xA9"sv, "\xFF\xFE\x63\0a\0f\0\xE9\0"sv,
        "\xFE\xFF\0c\0a\0f\0\xE9"sv, "\xFF\xFE\0\0c\0\0\0a\0\0\0f\0\0\0\xE9\0\0\0"sv}) {
    EXPECT_THAT(DecodeText(bytes), FieldsAre("café", 0)) << bytes;
  }
  EXPECT_THAT(DecodeText(""), FieldsAre("", 0));
}

TEST(EncodingTest, ANamedEncodingIsUsedEvenIfTheBytesAreValidUtf8) {
  EXPECT_THAT(DecodeText("\xEA\xEE\xF2", "windows-1251"), FieldsAre("кот", 0));
  EXPECT_THAT(DecodeText("\x94\x4C", "shift_jis"), FieldsAre("猫", 0));
  EXPECT_THAT(DecodeText("c\0a\0f\0\xE9\0"sv, "utf-16le"), FieldsAre("café", 0));
  EXPECT_THAT(DecodeText("\xC3\xA8", "gbk"), FieldsAre("猫", 0));  // In UTF-8 these bytes are "è".
}

// The expected texts are those of Python's bytes.decode(errors="replace").
TEST(EncodingTest, BytesThatDoNotDecodeAreCountedAndSpoilNothingElse) {
  EXPECT_THAT(DecodeText("猫 caf\xE9 é \xE7\x8C"), FieldsAre("猫 caf\uFFFD é \uFFFD", 2));
  EXPECT_THAT(DecodeText("\x94\x4C\x94", "shift_jis"), FieldsAre("猫\uFFFD", 1));
  EXPECT_THAT(DecodeText("\uFFFD"), FieldsAre("\uFFFD", 0));
}

TEST(EncodingTest, LinesMayEndInAnyWay) { EXPECT_THAT(SplitLines(" a\r\n\r\nb \rc\n"), ElementsAre("a", "b", "c")); }

}  // namespace
}  // namespace dalle2
