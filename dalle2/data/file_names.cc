#include "dalle2/data/file_names.h"

#include <fnmatch.h>
#include <glob.h>

#include <array>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr int64_t kMostShards = 10'000'000;
constexpr std::string_view kDigits = "0123456789";

std::string Escaped(std::string_view pattern) {
  return absl::StrReplaceAll(pattern, {{"\\", "\\\\"}, {"[", "\\["}, {"?", "\\?"}});
}

absl::StatusOr<int64_t> LargestExisting(const Url& url, const std::string& before, const std::string& after,
                                        const Storage& storage) {
  if (!url.can_list()) {
    return BadInput(url,
                    " cannot be listed, so its range needs an end, as in {00000..00099}. In JSON that is end_shard.");
  }
  ASSIGN_OR_RETURN(const std::vector<Url> found, Glob(url.WithText(absl::StrCat(before, "*", after)), storage));
  int64_t largest = 0;
  for (const Url& file : found) {
    const std::string_view middle = absl::StripSuffix(absl::StripPrefix(file.text(), before), after);
    if (int64_t number = 0; absl::SimpleAtoi(middle, &number)) largest = std::max(largest, number);
  }
  return largest;
}

// In a command, only digits make a range. Other braces are the shell's, or awk's.
size_t FirstBrace(const Url& url) {
  const std::string_view text = url.text();
  size_t open = text.find('{');
  for (; url.scheme() == Url::Scheme::kPipe && open != std::string_view::npos; open = text.find('{', open + 1)) {
    const std::string_view inside = text.substr(open + 1, text.find('}', open) - open - 1);
    const bool variable = open > 0 && text[open - 1] == '$';
    if (!variable && inside.find_first_of(" \"'$") == std::string_view::npos &&
        inside.find_first_of(".,") != std::string_view::npos)
      break;
  }
  return open;
}

// The brace that closes the one at `open`. `choices` gets what is between its commas, but for those of inner braces.
size_t ClosingBrace(std::string_view text, size_t open, std::vector<std::string>& choices) {
  choices = {""};
  int depth = 0;
  for (size_t at = open + 1; open < text.size() && at < text.size(); ++at) {
    if (text[at] == '}' && depth == 0) return at;
    if (text[at] == '{') ++depth;
    if (text[at] == '}') --depth;
    if (text[at] == ',' && depth == 0) {
      choices.emplace_back();
    } else {
      choices.back() += text[at];
    }
  }
  return std::string_view::npos;
}

}  // namespace

std::string NumberedName::With(int64_t other) const { return absl::StrFormat("%s%0*d%s", before, width, other, after); }

std::optional<NumberedName> SplitLastNumber(std::string_view name) {
  const size_t extension = std::min({name.rfind(".tar"), name.rfind(".tgz"), name.rfind(".npy")});
  const size_t last = name.find_last_of(kDigits, extension);
  if (last == std::string_view::npos) return std::nullopt;
  const size_t first = name.find_last_not_of(kDigits, last) + 1;
  NumberedName parts{std::string(name.substr(0, first)), 0, static_cast<int>(last + 1 - first),
                     std::string(name.substr(last + 1))};
  if (!absl::SimpleAtoi(name.substr(first, parts.width), &parts.number)) return std::nullopt;
  return parts;
}

std::optional<NumberedName> SplitNumber(std::string_view name) {
  const size_t of = name.rfind("-of-");
  if (of == std::string_view::npos || of == 0 || !absl::ascii_isdigit(name[of - 1])) return SplitLastNumber(name);
  std::optional<NumberedName> parts = SplitLastNumber(name.substr(0, of));
  const std::string_view total = name.substr(of + 4);
  if (!parts || !absl::SimpleAtoi(total.substr(0, total.find_first_not_of(kDigits)), &parts->total))
    return SplitLastNumber(name);
  parts->after = name.substr(of);
  return parts;
}

bool IsParquetName(std::string_view name) {
  return !name.starts_with('.') && absl::EndsWithIgnoreCase(name, ".parquet");
}

bool IsImageName(std::string_view name) {
  return !name.starts_with('.') && absl::StrContains(name, '.') && IsPictureExtension(name.substr(name.rfind('.') + 1));
}

bool IsTiffOrGif(std::string_view extension) {
  return std::ranges::any_of(std::array{"tif", "tiff", "gif"},
                             [&](const char* known) { return absl::EqualsIgnoreCase(extension, known); });
}

bool IsTarName(std::string_view name) {
  return !name.starts_with('.') &&
         std::ranges::any_of(std::array{".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2"},
                             [&](const char* extension) { return absl::EndsWithIgnoreCase(name, extension); });
}

bool IsPictureExtension(std::string_view extension) {
  return IsTiffOrGif(extension) ||
         std::ranges::any_of(std::array{"jpg", "jpeg", "png", "webp", "bmp", "jfif", "jpe"},
                             [&](const char* known) { return absl::EqualsIgnoreCase(extension, known); });
}

absl::StatusOr<std::vector<Url>> ExpandBraces(const Url& pattern, const Storage& storage) {
  const std::string& text = pattern.text();
  const size_t open = FirstBrace(pattern);
  std::vector<std::string> choices;
  const size_t close = ClosingBrace(text, open, choices);
  if (close == std::string::npos) return std::vector{pattern};
  const std::string before = text.substr(0, open);
  const std::string inside = text.substr(open + 1, close - open - 1);
  const std::string after = text.substr(close + 1);

  if (choices.size() > 1 && absl::StrContains(inside, '{')) {
    std::vector<Url> expanded;
    for (const std::string& choice : choices) {
      ASSIGN_OR_RETURN(const std::vector<Url> some,
                       ExpandBraces(pattern.WithText(absl::StrCat(before, choice, after)), storage));
      expanded.insert(expanded.end(), some.begin(), some.end());
      if (std::ssize(expanded) > kMostShards) return BadInput("it names over ten million shards.");
    }
    return expanded;
  }
  if (choices.size() == 1) {
    const std::vector<std::string> ends = absl::StrSplit(inside, "..");
    int64_t first = 0;
    int64_t last = 0;
    const bool has_first = ends.size() == 2 && absl::SimpleAtoi(ends[0], &first) && first >= 0;
    if (has_first && ends[1].empty()) {
      ASSIGN_OR_RETURN(last, LargestExisting(pattern, before, after, storage));
      last = std::max(first, last);
    }
    if (!has_first || !(ends[1].empty() || absl::SimpleAtoi(ends[1], &last)) || last < first ||
        last - first >= kMostShards) {
      return BadInput("it has {", inside, "}. Write a range such as {00000..00099}, or a list such as {a,b}.");
    }
    choices.clear();
    for (int64_t i = 0; i <= last - first; ++i) choices.push_back(absl::StrFormat("%0*d", ends[0].size(), first + i));
  }
  ASSIGN_OR_RETURN(const std::vector<Url> tails, ExpandBraces(pattern.WithText(after), storage));
  if (std::ssize(choices) * std::ssize(tails) > kMostShards) return BadInput("it names over ten million shards.");
  std::vector<Url> expanded;
  for (const std::string& choice : choices) {
    for (const Url& tail : tails) expanded.push_back(pattern.WithText(absl::StrCat(before, choice, tail.text())));
  }
  return expanded;
}

absl::StatusOr<std::vector<Url>> Glob(const Url& pattern, const Storage& storage) {
  std::vector<Url> urls;
  if (pattern.is_local()) {
    glob_t found{};
    if (glob(Escaped(pattern.text()).c_str(), GLOB_NOSORT, nullptr, &found) == 0) {
      for (const char* path : std::span(found.gl_pathv, found.gl_pathc)) urls.emplace_back(path);
    }
    globfree(&found);
    std::ranges::sort(urls, {}, &Url::text);
    return urls;
  }
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, storage.List(pattern.parent()));
  for (const FolderEntry& entry : entries) {
    if (!entry.is_folder && fnmatch(Escaped(pattern.name()).c_str(), entry.name.c_str(), FNM_PERIOD) == 0)
      urls.push_back(pattern.parent() / entry.name);
  }
  return urls;
}

absl::StatusOr<std::map<int64_t, Url>> NumberedFiles(const Url& folder, std::string_view extension,
                                                     std::string_view usual_prefix, bool only_usual,
                                                     const Storage& storage) {
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, storage.List(folder));
  std::map<std::string, std::map<int64_t, Url>, std::less<>> series;
  for (const FolderEntry& entry : entries) {
    const std::optional<NumberedName> parts = SplitNumber(entry.name);
    if (!parts || (parts->total == 0 ? parts->after != extension : !parts->after.ends_with(extension)) ||
        entry.name.starts_with('.'))
      continue;
    if (const auto [other, added] = series[parts->before].emplace(parts->number, folder / entry.name); !added) {
      return BadInput(other->second, " and ", entry.name, " have the same number. Remove one.");
    }
  }
  if (const auto usual = series.find(usual_prefix); usual != series.end()) return usual->second;
  if (series.empty() || only_usual) return std::map<int64_t, Url>();
  if (series.size() == 1) return series.begin()->second;
  return BadInput(folder, " holds both ", series.begin()->first, "N", extension, " and ", series.rbegin()->first, "N",
                  extension, ". Keep one series in the folder.");
}

absl::StatusOr<std::map<int64_t, Url>> NumberedFilesIfAny(const Url& folder, std::string_view extension,
                                                          std::string_view usual_prefix, const Storage& storage) {
  const absl::Status listed = storage.List(folder).status();
  if (absl::IsInvalidArgument(listed)) return std::map<int64_t, Url>();
  RETURN_IF_ERROR(listed);
  return NumberedFiles(folder, extension, usual_prefix, /*only_usual=*/false, storage);
}

}  // namespace dalle2
