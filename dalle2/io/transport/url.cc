#include "dalle2/io/transport/url.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr std::string_view kHidden = "***";
constexpr size_t kNone = std::string_view::npos;

std::string_view BeforeQuery(std::string_view url) { return url.substr(0, url.find('?')); }

// Hides the user, the password and the query, which is where signed URLs keep their signature.
std::string PlainUrl(std::string_view url) {
  std::string plain(BeforeQuery(url));
  const size_t host = url.find("://") + 3;
  // A secret key may hold slashes, so a colon that no port follows also marks one.
  const std::string_view first = url.substr(host, url.find('/', host) - host);
  const bool has_user =
      absl::StrContains(first, '@') ||
      (absl::StrContains(first, ':') && first.find_first_not_of("0123456789", first.rfind(':') + 1) != kNone);
  if (const size_t at = plain.rfind('@'); has_user && at != kNone && at >= host)
    plain.replace(host, at - host, kHidden);
  return absl::StrContains(url, '?') ? absl::StrCat(plain, "?", kHidden) : plain;
}

bool NamesShard(std::string_view word) {
  return absl::StrContains(BeforeQuery(word), ".tar") || absl::StrContains(BeforeQuery(word), ".tgz");
}

// Nothing tells which argument of an unknown program is a secret, so only those that cannot be one are shown.
std::string PlainWord(std::string_view word, bool first) {
  constexpr std::array kHarmless = {"", "-", "|", "||", "&&", "true", "aws", "s3", "cp", "cat", "get"};
  if (absl::StrContains(word, "://")) return PlainUrl(word);
  if (const size_t equals = word.find('='); equals != kNone) return absl::StrCat(word.substr(0, equals + 1), kHidden);
  const bool flag = word.starts_with("--") || (word.starts_with('-') && word.size() <= 5);
  return std::string(first || flag || NamesShard(word) || std::ranges::count(kHarmless, word) > 0 ? word : kHidden);
}

std::string PlainCommand(std::string_view command) {
  std::vector<std::string> words;
  for (const std::string_view word : absl::StrSplit(command, ' ')) words.push_back(PlainWord(word, words.empty()));
  return absl::StrJoin(words, " ");
}

std::string PercentEncoded(std::string_view path) {
  std::string encoded;
  for (const char c : path) {
    const bool plain = absl::ascii_isalnum(c) || absl::StrContains("/-._~", c);
    encoded += plain ? std::string(1, c) : absl::StrFormat("%%%02X", static_cast<uint8_t>(c));
  }
  return encoded;
}

}  // namespace

std::string WithoutCredentials(std::string_view typed) {
  if (absl::ConsumePrefix(&typed, "pipe:")) return "pipe:" + PlainCommand(absl::StripAsciiWhitespace(typed));
  return absl::StrContains(typed, "://") && !typed.starts_with("file://") ? PlainUrl(typed) : std::string(typed);
}

absl::StatusOr<Url> Url::Parse(std::string_view typed) {
  const bool local = !typed.starts_with("pipe:") && !absl::StrContains(typed, "://");
  if (local || absl::ConsumePrefix(&typed, "file://")) return Url(typed);
  if (absl::StrContains(typed, kHidden)) {
    return BadInput("it holds ***, which stands for what a saved config leaves out as a possible credential. ",
                    "Give the whole URL again.");
  }
  if (absl::ConsumePrefix(&typed, "pipe:")) return Url(Scheme::kPipe, std::string(absl::StripAsciiWhitespace(typed)));
  if (typed.starts_with("http://") || typed.starts_with("https://")) return Url(Scheme::kHttp, std::string(typed));
  if (absl::ConsumePrefix(&typed, "hf://")) return Url(Scheme::kHub, std::string(typed));
  if (!typed.starts_with("s3://")) {
    return BadInput(typed.substr(0, typed.find("://") + 3),
                    " cannot be read. Give a path, http(s)://, s3://, hf://, or ",
                    "pipe: with a command that prints the file.");
  }
  if (PlainUrl(typed) != typed) {
    return BadInput("an s3:// URL takes no credentials and no query. Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and ",
                    "AWS_ENDPOINT_URL, or use a profile.");
  }
  return Url(Scheme::kS3, std::string(absl::StripPrefix(typed, "s3://")));
}

std::string Url::name() const {
  std::string_view path = text_;
  if (scheme_ == Scheme::kPipe) {
    const std::vector<std::string_view> words = absl::StrSplit(text_, absl::ByAnyChar(" '\""), absl::SkipEmpty());
    if (const auto word = std::ranges::find_if(words, NamesShard); word != words.end()) path = *word;
  }
  if (scheme_ == Scheme::kHttp || scheme_ == Scheme::kPipe) path = BeforeQuery(path);
  path = absl::StripSuffix(path, "/");
  return std::string(path.substr(path.rfind('/') + 1));
}

Url Url::parent() const {
  if (is_local()) return Url((Path(text_) / "").parent_path().parent_path());
  const std::string_view path = scheme_ == Scheme::kHttp ? BeforeQuery(text_) : text_;
  return WithText(absl::StrCat(path.substr(0, absl::StripSuffix(path, "/").rfind('/')), text_.substr(path.size())));
}

Url Url::operator/(std::string_view relative) const {
  if (relative.empty()) return *this;
  if (is_local()) return Url(Path(text_) / relative);
  // A name from a listing must never become a command.
  const Scheme scheme = scheme_ == Scheme::kPipe ? Scheme::kS3 : scheme_;
  if (scheme != Scheme::kHttp) return {scheme, absl::StrCat(absl::StripSuffix(text_, "/"), "/", relative)};
  const std::string_view path = BeforeQuery(text_);
  return WithText(absl::StrCat(absl::StripSuffix(path, "/"), "/", PercentEncoded(relative), text_.substr(path.size())));
}

std::string Url::Shown() const {
  if (scheme_ == Scheme::kHttp) return PlainUrl(text_);
  if (scheme_ == Scheme::kPipe) return "pipe:" + PlainCommand(text_);
  if (scheme_ == Scheme::kHub) return "hf://" + text_;
  return scheme_ == Scheme::kS3 ? "s3://" + text_ : text_;
}

std::string Url::WithoutSecrets(std::string output) const {
  const std::string shown = Shown();
  for (const std::string_view part : absl::StrSplit(text_, absl::ByAnyChar(" '\"=?&:@"), absl::SkipEmpty())) {
    if (part.size() > 3 && !absl::StrContains(shown, part)) absl::StrReplaceAll({{part, kHidden}}, &output);
  }
  return output;
}

}  // namespace dalle2
