#include <set>

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/text/bpe_tokenizer.h"
#include "dalle2/text/clip_tokenizer.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

Path Testdata() { return "dalle2/text/testdata"; }

TEST(BpeTest, TokensMatchDallePytorchs) {
  const auto expected = nlohmann::json::parse(Contents(Testdata() / "bpe_tokens.json"));
  std::set<uint64_t> fingerprints;
  for (const std::string name : {"clip", "bytes", "words", "bert", "sequences"}) {
    const std::unique_ptr<Tokenizer> own =
        name == "clip" ? nullptr : MakeBpeTokenizer(Contents(Testdata() / (name + ".json"))).value();
    const Tokenizer& tokenizer = *(own == nullptr ? &ClipTokenizer::Bare() : own.get());
    EXPECT_TRUE(fingerprints.insert(tokenizer.fingerprint()).second);
    for (size_t i = 0; i < expected["captions"].size(); ++i) {
      std::vector<int64_t> tokens(48);
      const bool whole = tokenizer.Encode(expected["captions"][i].get<std::string>(), tokens);
      EXPECT_EQ(tokens, expected[name][i].get<std::vector<int64_t>>()) << name << " " << i;
      EXPECT_EQ(whole, tokens.back() == 0) << name << " " << i;
    }
  }
}

TEST(BpeTest, WhatIsNotSupportedIsRefusedByName) {
  const std::string text = Contents(Testdata() / "words.json");
  for (const auto& [from, to, message] : {std::tuple{"\"BPE\"", "\"Unigram\"", "not a BPE"},
                                          {"\"NFC\"", "\"Precompiled\"", "normalizer Precompiled"},
                                          {"\"Whitespace\"", "\"Metaspace\"", "pre_tokenizer Metaspace"},
                                          {"\"dropout\":null", "\"dropout\":0.1", "dropout"},
                                          {"\"vocab\"", "\"words\"", "another form"},
                                          {"\"merges\":[", "\"merges\":[\"zz q\",", "not in its vocabulary"}}) {
    EXPECT_THAT(MakeBpeTokenizer(absl::StrReplaceAll(text, {{from, to}})), IsBadInput(message));
  }
  EXPECT_THAT(MakeBpeTokenizer("93 29904\n9601 4"), IsBadInput("YouTokenToMe"));
}

}  // namespace
}  // namespace dalle2
