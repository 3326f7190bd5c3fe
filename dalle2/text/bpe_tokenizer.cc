#include "dalle2/text/bpe_tokenizer.h"

#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/text/encoding.h"
#include "dalle2/text/text_rules.h"

namespace dalle2 {
namespace {

using Json = nlohmann::json;

std::string TextOf(const Json& object, const char* key) {
  return object.value(key, Json()).is_null() ? "" : object[key].get<std::string>();
}

class BpeTokenizer : public Tokenizer {
 public:
  absl::Status Load(const Json& json) {
    const Json& model = json.at("model");
    if (model.value("type", "BPE") != "BPE" || !model.contains("merges"))
      return BadInput("its model is not a BPE. Give the tokenizer.json of one.");
    if (const Json dropout = model.value("dropout", Json()); !dropout.is_null() && dropout != 0)
      return BadInput("its BPE has dropout, which is not supported. Set that to null.");
    for (const auto& [token, id] : model.at("vocab").items()) RETURN_IF_ERROR(Add(token, id, vocabulary_));
    for (const Json& token : json.value("added_tokens", Json::array())) {
      // A caption that spells out a special token is only text.
      Ids ignored;
      RETURN_IF_ERROR(Add(token.at("content"), token.at("id"), token.value("special", false) ? ignored : added_));
    }
    prefix_ = TextOf(model, "continuing_subword_prefix");
    suffix_ = TextOf(model, "end_of_word_suffix");
    unknown_ = Find(TextOf(model, "unk_token"));
    fuse_unknown_ = model.value("fuse_unk", false);
    byte_fallback_ = model.value("byte_fallback", false);
    whole_words_ = model.value("ignore_merges", false);
    RETURN_IF_ERROR(LoadMerges(model.at("merges")));
    const Json normalizer = json.value("normalizer", Json());
    const Json splitter = json.value("pre_tokenizer", Json());
    ASSIGN_OR_RETURN(normalize_, ReadNormalizer(normalizer));
    ASSIGN_OR_RETURN(split_, ReadPreTokenizer(splitter));
    fingerprint_ = Hash(fingerprint_, absl::StrCat(normalizer.dump(), splitter.dump(), prefix_, " ", suffix_, " ",
                                                   unknown_, " ", fuse_unknown_, byte_fallback_, whole_words_));
    return absl::OkStatus();
  }

  int64_t vocab_size() const override { return size_; }
  uint64_t fingerprint() const override { return fingerprint_; }

  bool Encode(std::string_view utf8, std::span<int64_t> out) const override {
    std::vector<int32_t> ids;
    const std::string text = normalize_(std::string(utf8))[0];
    for (std::string_view rest = text; !rest.empty() && ids.size() <= out.size();) {
      // The first added token, and of those that start there the longest.
      std::tuple<size_t, int64_t, int32_t> next = {rest.size(), 0, -1};
      for (const auto& [token, id] : added_) next = std::min(next, {rest.find(token), -std::ssize(token), id});
      const auto [start, minus_length, id] = next;
      for (const std::string& word :
           start == 0 ? std::vector<std::string>() : split_(std::string(rest.substr(0, start)))) {
        if (ids.size() <= out.size()) AppendWord(word, ids);
      }
      if (id >= 0) ids.push_back(id);
      rest.remove_prefix(start - minus_length);
    }
    return CopyTokens(ids, out);
  }

 private:
  using Ids = absl::flat_hash_map<std::string, int32_t>;
  struct Merge {
    size_t rank;
    int32_t result;
  };

  absl::Status Add(const std::string& token, const Json& id, Ids& ids) {
    if (token.empty() || !id.is_number_unsigned() || id > 1e7)
      return BadInput("its token '", token, "' is empty or has no usable id.");
    ids[token] = id;
    size_ = std::max(size_, id.get<int64_t>() + 1);
    fingerprint_ = Hash(Hash(fingerprint_, token), id.get<int64_t>());
    return absl::OkStatus();
  }

  absl::Status LoadMerges(const Json& merges) {
    for (const Json& merge : merges) {
      using Pair = std::pair<std::string, std::string>;
      const Pair pair = merge.is_string() ? Pair(absl::StrSplit(merge.get_ref<const std::string&>(), ' '))
                                          : Pair(merge.at(0), merge.at(1));
      const int32_t result = Find(absl::StrCat(pair.first, absl::StripPrefix(pair.second, prefix_)));
      if (std::min({Find(pair.first), Find(pair.second), result}) < 0)
        return BadInput("its merge ", merge.dump(), " is not in its vocabulary.");
      merges_.try_emplace({Find(pair.first), Find(pair.second)}, Merge{merges_.size(), result});
      fingerprint_ = Hash(Hash(fingerprint_, pair.first), pair.second);
    }
    return absl::OkStatus();
  }

  int32_t Find(std::string_view token) const {
    const auto found = vocabulary_.find(token);
    return found == vocabulary_.end() ? -1 : found->second;
  }

  std::vector<int32_t> Letters(const std::string& word) const {
    const std::u32string letters = ToCodePoints(word);
    std::vector<int32_t> ids;
    for (size_t i = 0; i < letters.size(); ++i) {
      const std::string token =
          absl::StrCat(i > 0 ? prefix_ : "", ToUtf8(letters.substr(i, 1)), i + 1 == letters.size() ? suffix_ : "");
      std::vector<int32_t> own = {Find(token)};
      if (own[0] < 0 && byte_fallback_) {
        own.clear();
        for (const char byte : token) own.push_back(Find(absl::StrFormat("<0x%02X>", static_cast<uint8_t>(byte))));
      }
      if (std::ranges::min(own) >= 0) {
        ids.insert(ids.end(), own.begin(), own.end());
      } else if (unknown_ >= 0 && (!fuse_unknown_ || ids.empty() || ids.back() != unknown_)) {
        ids.push_back(unknown_);
      }
    }
    return ids;
  }

  void AppendWord(const std::string& word, std::vector<int32_t>& out) const {
    std::vector<int32_t> ids =
        whole_words_ && Find(word) >= 0 ? std::vector{Find(word)} : Letters(std::string(CutText(word, kLongestWord)));
    for (;;) {
      const Merge* best = nullptr;
      int64_t place = 0;
      for (int64_t i = 0; i + 1 < std::ssize(ids); ++i) {
        const auto merge = merges_.find(std::pair(ids[i], ids[i + 1]));
        if (merge == merges_.end() || (best != nullptr && best->rank <= merge->second.rank)) continue;
        best = &merge->second;
        place = i;
      }
      if (best == nullptr) break;
      ids[place] = best->result;
      ids.erase(ids.begin() + place + 1);
    }
    out.insert(out.end(), ids.begin(), ids.end());
  }

  // Bytes. Merging takes the square of a word's length, and no context has room for the tokens of a longer one.
  static constexpr size_t kLongestWord = 8192;

  Ids vocabulary_;
  Ids added_;
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
  std::string prefix_;
  std::string suffix_;
  int32_t unknown_ = -1;
  bool fuse_unknown_ = false;
  bool byte_fallback_ = false;
  bool whole_words_ = false;
  TextRule normalize_;
  TextRule split_;
  int64_t size_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> MakeBpeTokenizer(std::string_view json) {
  constexpr std::string_view kCure =
      " Give a tokenizer.json of Hugging Face's `tokenizers`. YouTokenToMe's files are not supported.";
  const absl::StatusOr<Json> parsed = ParseShallowJson(DecodeText(json).text);
  if (!parsed.ok()) return BadInput(parsed.status().message(), kCure);
  auto tokenizer = std::make_unique<BpeTokenizer>();
  try {
    RETURN_IF_ERROR(tokenizer->Load(*parsed));
  } catch (const Json::exception& error) {
    return BadInput("it has another form than expected (", error.what(), ").", kCure);
  }
  return tokenizer;
}

}  // namespace dalle2
