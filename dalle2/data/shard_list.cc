#include "dalle2/data/shard_list.h"

#include <glob.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr int64_t kMostShards = 10'000'000;
constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kSkipCure = "data.skip_missing_shards=true";

// "img_emb_" + "00012" + ".npy": a name around its last run of digits before the extension.
struct NumberedName {
  std::string before;
  int64_t number;
  int width;
  std::string after;

  std::string With(int64_t other) const { return absl::StrFormat("%s%0*d%s", before, width, other, after); }
};

std::optional<NumberedName> SplitNumber(std::string_view name) {
  const size_t extension = std::min({name.rfind(".tar"), name.rfind(".tgz"), name.rfind(".npy")});
  const size_t last = name.find_last_of(kDigits, extension);
  if (last == std::string_view::npos) return std::nullopt;
  const size_t first = name.find_last_not_of(kDigits, last) + 1;
  NumberedName parts{std::string(name.substr(0, first)), 0, static_cast<int>(last + 1 - first),
                     std::string(name.substr(last + 1))};
  if (!absl::SimpleAtoi(name.substr(first, parts.width), &parts.number)) return std::nullopt;
  return parts;
}

// Only * is special: brackets and question marks occur in folder names.
std::vector<std::string> Glob(const std::string& pattern) {
  glob_t found{};
  const std::string escaped = absl::StrReplaceAll(pattern, {{"\\", "\\\\"}, {"[", "\\["}, {"?", "\\?"}});
  std::vector<std::string> paths;
  if (glob(escaped.c_str(), GLOB_NOSORT, nullptr, &found) == 0)
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::ranges::sort(paths);
  return paths;
}

int64_t LargestExisting(const std::string& before, const std::string& after, int64_t at_least) {
  for (const std::string& path : Glob(absl::StrCat(before, "*", after))) {
    const std::string_view middle = absl::StripSuffix(absl::StripPrefix(path, before), after);
    if (int64_t number = 0; absl::SimpleAtoi(middle, &number)) at_least = std::max(at_least, number);
  }
  return at_least;
}

absl::StatusOr<Path> LocalPath(std::string_view key, std::string_view url) {
  absl::ConsumePrefix(&url, "file://");
  if (url.starts_with("pipe:") || absl::StrContains(url, "://")) {
    // The rest may hold a credential.
    return BadInput(key, " starts with ", url.substr(0, url.find(':') + 1),
                    ", and only local files can be read so far. Copy or mount the data, and set ", key, "=PATH.");
  }
  return Path(url);
}

bool IsTarName(const std::string& name) {
  const std::string lower = absl::AsciiStrToLower(name);
  return !name.starts_with('.') &&
         std::ranges::any_of(std::array{".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2"},
                             [&](const char* extension) { return lower.ends_with(extension); });
}

// Shards that were found by listing should be numbered without a gap. Puts the missing ones in, to be reported.
std::vector<std::string> WithGapsFilled(const std::vector<std::string>& found) {
  std::map<int64_t, NumberedName> numbered;
  for (const std::string& path : found) {
    std::optional<NumberedName> name = SplitNumber(Path(path).filename().string());
    if (!name) return found;
    name->before = (Path(path).parent_path() / name->before).string();
    const NumberedName& model = numbered.empty() ? *name : numbered.begin()->second;
    if (name->before != model.before || name->after != model.after) return found;
    if (!numbered.emplace(name->number, *name).second) return found;
  }
  // Numbers as sparse as dates or offsets are no sequence.
  if (found.empty() || numbered.rbegin()->first - numbered.begin()->first > 10 * std::ssize(found)) return found;
  std::vector<std::string> all;
  for (int64_t number = numbered.begin()->first; number <= numbered.rbegin()->first; ++number) {
    all.push_back(std::prev(numbered.upper_bound(number))->second.With(number));
  }
  return all;
}

absl::StatusOr<std::vector<std::string>> TarPaths(const std::string& url) {
  ASSIGN_OR_RETURN(const Path path, LocalPath("data.url", url));
  std::vector<std::string> paths;
  if (IsFolder(path)) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path));
    for (const std::string& name : names) {
      if (IsTarName(name)) paths.push_back(path / name);
    }
    return WithGapsFilled(paths);
  }
  if (Exists(path)) return std::vector{path.string()};
  ASSIGN_OR_RETURN(const std::vector<std::string> patterns, ExpandBraces(path));
  for (const std::string& pattern : patterns) {
    if (absl::StrContains(pattern, '*')) {
      std::ranges::copy(WithGapsFilled(Glob(pattern)), std::back_inserter(paths));
    } else {
      paths.push_back(pattern);
    }
  }
  return paths;
}

// By shard number. Where a folder holds several series, `usual_prefix` picks one.
absl::StatusOr<std::map<int64_t, Path>> EmbeddingFiles(const Path& folder, std::string_view usual_prefix,
                                                       bool only_usual) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::map<std::string, std::map<int64_t, Path>, std::less<>> series;
  for (const std::string& name : names) {
    const std::optional<NumberedName> parts = SplitNumber(name);
    if (!parts || parts->after != ".npy" || name.starts_with('.')) continue;
    if (const auto [other, added] = series[parts->before].emplace(parts->number, folder / name); !added) {
      return BadInput(other->second.string(), " and ", name, " have the same shard number. Remove one.");
    }
  }
  if (const auto usual = series.find(usual_prefix); usual != series.end()) return usual->second;
  if (series.empty() || only_usual) return std::map<int64_t, Path>();
  if (series.size() == 1) return series.begin()->second;
  return BadInput(folder.string(), " holds both ", series.begin()->first, "N.npy and ", series.rbegin()->first,
                  "N.npy. Keep one series in the folder.");
}

absl::Status AttachEmbeddings(const DataConfig& config, bool text, std::vector<Shard>& shards) {
  const std::string_view key = text ? "data.text_embeddings_url" : "data.image_embeddings_url";
  const std::string& url = text ? config.text_embeddings_url() : config.image_embeddings_url();
  ASSIGN_OR_RETURN(const Path folder, url.empty() ? shards[0].tar.parent_path() : LocalPath(key, url));
  const absl::StatusOr<std::map<int64_t, Path>> files =
      EmbeddingFiles(folder, text ? "text_emb_" : "img_emb_", url.empty());
  if (!files.ok()) return At(key, files.status());
  if (files->empty()) {
    if (!url.empty()) return BadInput(key, ": ", url, " holds no .npy file whose name ends in a shard's number.");
    if (!text) return absl::OkStatus();  // They may be in the tars.
    return BadInput("decoder.unet.cond_on_text_encodings is true, and captions cannot be encoded on the fly yet. Set ",
                    key, " to a folder of text encodings, or set it to false.");
  }
  std::vector<Shard> kept;
  std::set<int64_t> numbers;
  for (Shard& shard : shards) {
    const std::optional<NumberedName> name = SplitNumber(shard.tar.filename().string());
    if (!name || !numbers.insert(name->number).second) {
      return BadInput(shard.tar.string(),
                      " needs a number of its own at the end of its name, to pair it with a file in ", folder.string(),
                      ".");
    }
    if (const auto file = files->find(name->number); file != files->end()) {
      (text ? shard.text_embeddings : shard.image_embeddings) = file->second;
      kept.push_back(std::move(shard));
      continue;
    }
    const Path missing = folder / SplitNumber(files->begin()->second.filename().string())->With(name->number);
    const std::string fault = absl::StrCat(missing.string(), " is missing (", shard.tar.string(), " needs it).");
    if (!config.skip_missing_shards()) return BadInput(fault, " Add it, or set ", kSkipCure, ".");
    LOG_FIRST_N(WARNING, 10) << fault << " That shard is left out.";
  }
  if (kept.empty()) return BadInput("no shard of data.url has a file in ", folder.string(), ". Check ", key, ".");
  shards = std::move(kept);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandBraces(const std::string& pattern) {
  const size_t open = pattern.find('{');
  const size_t close = pattern.find('}', open);
  if (close == std::string::npos) return std::vector{pattern};
  const std::string before = pattern.substr(0, open);
  const std::string inside = pattern.substr(open + 1, close - open - 1);
  const std::string after = pattern.substr(close + 1);

  std::vector<std::string> choices = absl::StrSplit(inside, ',');
  if (choices.size() == 1) {
    const std::vector<std::string> ends = absl::StrSplit(inside, "..");
    int64_t first = 0;
    int64_t last = 0;
    const bool has_first = ends.size() == 2 && absl::SimpleAtoi(ends[0], &first) && first >= 0;
    if (has_first && ends[1].empty()) last = LargestExisting(before, after, first);
    if (!has_first || !(ends[1].empty() || absl::SimpleAtoi(ends[1], &last)) || last < first ||
        last - first >= kMostShards) {
      return BadInput("data.url has {", inside, "}. Write a range such as {00000..00099}, or a list such as {a,b}.");
    }
    choices.clear();
    for (int64_t i = first; i <= last; ++i) choices.push_back(absl::StrFormat("%0*d", ends[0].size(), i));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> tails, ExpandBraces(after));
  if (std::ssize(choices) * std::ssize(tails) > kMostShards) return BadInput("data.url names over ten million shards.");
  std::vector<std::string> expanded;
  for (const std::string& choice : choices) {
    for (const std::string& tail : tails) expanded.push_back(absl::StrCat(before, choice, tail));
  }
  return expanded;
}

absl::StatusOr<std::vector<Shard>> ListShards(const DataConfig& config, const SampleSpec& spec) {
  if (config.url().empty()) return BadInput("data.url is not set. Give a folder of .tar shards, or a pattern.");
  ASSIGN_OR_RETURN(const std::vector<std::string> paths, TarPaths(config.url()));
  std::vector<Shard> shards;
  std::map<uint64_t, int> times_seen;
  for (const Path path : paths) {
    std::error_code error;
    const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
    if (error == std::errc::no_such_file_or_directory && paths.size() > 1) {
      const std::string fault =
          absl::StrCat(path.string(), " is missing (data.url covers ", Path(paths[0]).filename().string(), " to ",
                       Path(paths.back()).filename().string(), ").");
      if (!config.skip_missing_shards()) return BadInput(fault, " Fix the range, or set ", kSkipCure, ".");
      LOG_FIRST_N(WARNING, 10) << fault << " It is left out.";
      continue;
    }
    if (error) return At("data.url", FileError("read", path, error.value()));
    const std::optional<NumberedName> name = SplitNumber(path.filename().string());
    const uint64_t label = name ? name->number : Hash(0, path.filename().string());
    shards.push_back({.tar = path, .bytes = bytes, .id = Hash(label, times_seen[label]++)});
  }
  if (shards.empty()) return BadInput("data.url: there is no .tar shard at ", config.url(), ".");
  if (spec.image_embed_dim > 0) RETURN_IF_ERROR(AttachEmbeddings(config, /*text=*/false, shards));
  if (spec.text_embed_dim > 0) RETURN_IF_ERROR(AttachEmbeddings(config, /*text=*/true, shards));
  return shards;
}

}  // namespace dalle2
