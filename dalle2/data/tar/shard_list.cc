#include "dalle2/data/tar/shard_list.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/data/file_names.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Urls = std::vector<Url>;

constexpr std::string_view kSkipCure = "data.skip_missing_shards=true";

bool CanList(const Url& url) { return url.is_local() || url.scheme() == Url::Scheme::kS3; }

// Shards that were found by listing should be numbered without a gap. Puts the missing ones in, to be reported.
Urls WithGapsFilled(const Urls& found) {
  std::map<int64_t, NumberedName> numbered;
  for (const Url& url : found) {
    std::optional<NumberedName> name = SplitNumber(url.name());
    if (!name) return found;
    name->before.insert(0, url.text().substr(0, url.text().size() - url.name().size()));
    const NumberedName& model = numbered.empty() ? *name : numbered.begin()->second;
    if (name->before != model.before || name->after != model.after) return found;
    if (!numbered.emplace(name->number, *name).second) return found;
  }
  // Numbers as sparse as dates or offsets are no sequence.
  if (found.empty() || numbered.rbegin()->first - numbered.begin()->first > 10 * std::ssize(found)) return found;
  Urls all;
  for (int64_t i = 0; i <= numbered.rbegin()->first - numbered.begin()->first; ++i) {
    const int64_t number = numbered.begin()->first + i;
    all.push_back(found[0].WithText(std::prev(numbered.upper_bound(number))->second.With(number)));
  }
  return all;
}

absl::StatusOr<Urls> ReadList(const Url& list, const Storage& storage) {
  ASSIGN_OR_RETURN(const std::string bytes, storage.Read(list, 0, 1 << 30));
  const std::string text = DecodeText(bytes).text;
  if (absl::StrContains(text, '\0')) return BadInput(list, " is not UTF-8. Save it as UTF-8.");
  Urls urls;
  for (const std::string_view line : SplitLines(text)) {
    if (line.starts_with('#')) continue;
    if (line.starts_with("pipe:"))
      return BadInput(list, " has a pipe: command, and nothing in a file is run. Put the command in data.url.");
    const absl::StatusOr<Url> url = Url::Parse(line);
    RETURN_IF_ERROR(At(list.Shown(), url.status()));
    urls.push_back(url->is_local() && !url->text().starts_with('/') ? list.parent() / url->text() : *url);
  }
  return urls;
}

// The shards that one name without braces stands for.
absl::StatusOr<Urls> TarsAt(const Url& url, const Storage& storage) {
  if (url.scheme() != Url::Scheme::kPipe && url.name().ends_with(".txt")) return ReadList(url, storage);
  if (!CanList(url)) return Urls{url};
  if (absl::StrContains(url.text(), '*')) {
    ASSIGN_OR_RETURN(const Urls found, Glob(url, storage));
    return WithGapsFilled(found);
  }
  if (url.is_local() ? !IsFolder(url.text()) : IsTarName(url.name())) return Urls{url};
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, storage.List(url));
  Urls found;
  for (const FolderEntry& entry : entries) {
    if (!entry.is_folder && IsTarName(entry.name)) found.push_back(url / entry.name);
  }
  return WithGapsFilled(found);
}

absl::StatusOr<Urls> TarUrls(std::string_view typed, const Storage& storage) {
  Urls urls;
  // :: is also in IPv6 addresses, and may be in a command.
  const bool whole = typed.starts_with("pipe:") || absl::StrContains(typed, "://[");
  for (const std::string_view part : absl::StrSplit(typed, absl::MaxSplits("::", whole ? 0 : INT_MAX))) {
    ASSIGN_OR_RETURN(const Url url, Url::Parse(part));
    ASSIGN_OR_RETURN(const Urls names, url.is_local() && Exists(url.text()) ? Urls{url} : ExpandBraces(url, storage));
    for (const Url& name : names) {
      ASSIGN_OR_RETURN(const Urls tars, TarsAt(name, storage));
      urls.insert(urls.end(), tars.begin(), tars.end());
    }
  }
  return urls;
}

absl::StatusOr<std::vector<std::optional<int64_t>>> SizesOf(const Urls& urls, const Storage& storage) {
  // One request lists a thousand objects. A bucket that cannot be listed may still be read.
  std::map<std::string, int64_t> listed;
  std::set<std::string> folders;
  for (const Url& url : urls) {
    if (url.scheme() != Url::Scheme::kS3 || urls.size() < 20 || !folders.insert(url.parent().text()).second) continue;
    const absl::StatusOr<std::vector<FolderEntry>> entries = storage.List(url.parent());
    if (absl::IsUnavailable(entries.status())) return entries.status();
    for (const FolderEntry& entry : entries.value_or(std::vector<FolderEntry>()))
      listed[(url.parent() / entry.name).text()] = entry.bytes;
  }
  std::vector<std::optional<int64_t>> sizes(urls.size());
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(urls), kWaitingThreads, [&](int64_t i) -> absl::Status {
    const auto found = listed.find(urls[i].text());
    ASSIGN_OR_RETURN(sizes[i], found == listed.end() ? storage.Size(urls[i]) : std::optional(found->second));
    return absl::OkStatus();
  }));
  return sizes;
}

// A web server has no listing, so the names are taken to be the usual ones.
absl::StatusOr<std::map<int64_t, Url>> UsualFiles(const Url& folder, std::string_view prefix,
                                                  const std::vector<TarFiles>& tars, const Storage& storage) {
  std::vector<int64_t> numbers;
  Urls urls;
  for (const TarFiles& files : tars) {
    const std::optional<NumberedName> name = SplitNumber(files.tar.name());
    if (!name) continue;
    numbers.push_back(name->number);
    urls.push_back(folder / NumberedName{std::string(prefix), 0, name->width, ".npy"}.With(name->number));
  }
  ASSIGN_OR_RETURN(const auto sizes, SizesOf(urls, storage));
  std::map<int64_t, Url> found;
  for (size_t i = 0; i < urls.size(); ++i) {
    if (sizes[i]) found[numbers[i]] = urls[i];
  }
  return found;
}

absl::StatusOr<std::map<int64_t, Url>> EmbeddingFiles(const std::string& typed, std::string_view prefix,
                                                      const std::vector<TarFiles>& tars, const Storage& storage) {
  if (typed.empty()) {
    const Url& first = tars[0].tar;
    if (first.scheme() == Url::Scheme::kPipe) return std::map<int64_t, Url>();
    if (CanList(first)) return NumberedFiles(first.parent(), ".npy", prefix, /*only_usual=*/true, storage);
    const absl::StatusOr<std::map<int64_t, Url>> probe = UsualFiles(first.parent(), prefix, {tars[0]}, storage);
    return probe.ok() && !probe->empty() ? UsualFiles(first.parent(), prefix, tars, storage) : std::map<int64_t, Url>();
  }
  ASSIGN_OR_RETURN(const Url folder, Url::Parse(typed));
  if (folder.scheme() == Url::Scheme::kPipe)
    return BadInput("a command has no folder. Give a path, s3:// or http(s)://.");
  if (!CanList(folder)) return UsualFiles(folder, prefix, tars, storage);
  if (folder.name() == "text_emb") {
    const auto metadata = NumberedFiles(folder.parent() / "metadata", ".parquet", "metadata_", true, storage);
    if (metadata.ok() && !metadata->empty()) {
      return BadInput(folder,
                      " is clip-retrieval's, whose rows are not in the order of the shards' keys. Write such files "
                      "with `dalle2 embed --layout=ordered`.");
    }
  }
  return NumberedFiles(folder, ".npy", prefix, /*only_usual=*/false, storage);
}

}  // namespace

absl::StatusOr<std::vector<TarFiles>> ListTars(std::string_view typed, const DataContext& context) {
  ASSIGN_OR_RETURN(const Urls urls, TarUrls(typed, context.storage));
  ASSIGN_OR_RETURN(const auto sizes, SizesOf(urls, context.storage));
  std::vector<TarFiles> tars;
  std::map<uint64_t, int> times_seen;
  for (size_t i = 0; i < urls.size(); ++i) {
    if (!sizes[i]) {
      if (urls.size() == 1) return FileError("read", urls[i].Shown(), ENOENT);
      const std::string fault =
          absl::StrCat(urls[i], " is missing (the shards go from ", urls[0].name(), " to ", urls.back().name(), ").");
      if (!context.config.skip_missing_shards()) return BadInput(fault, " Fix the range, or set ", kSkipCure, ".");
      LOG_FIRST_N(WARNING, 10) << fault << " It is left out.";
      continue;
    }
    const std::optional<NumberedName> name = SplitNumber(urls[i].name());
    const uint64_t label = name ? name->number : Hash(0, urls[i].name());
    tars.push_back({.tar = urls[i], .id = Hash(label, times_seen[label]++)});
  }
  if (tars.empty()) return BadInput("there is no .tar shard at ", WithoutCredentials(typed), ".");
  return tars;
}

absl::StatusOr<bool> AttachEmbeddings(const std::string& typed, bool text, const DataContext& context,
                                      std::vector<TarFiles>& tars) {
  const std::string_view key = text ? "data.text_embeddings_url" : "data.image_embeddings_url";
  const absl::StatusOr<std::map<int64_t, Url>> files =
      EmbeddingFiles(typed, text ? "text_emb_" : "img_emb_", tars, context.storage);
  RETURN_IF_ERROR(At(key, files.status()));
  if (files->empty()) {
    if (typed.empty()) return false;
    return BadInput(key, ": ", WithoutCredentials(typed), " holds no .npy file whose name ends in a shard's number.");
  }
  const Url& model = files->begin()->second;
  std::vector<TarFiles> kept;
  std::set<int64_t> numbers;
  for (TarFiles& shard : tars) {
    const std::optional<NumberedName> name = SplitNumber(shard.tar.name());
    if (!name || !numbers.insert(name->number).second) {
      return BadInput(shard.tar, " needs a number of its own at the end of its name, to pair it with a file in ",
                      model.parent(), ".");
    }
    if (const auto file = files->find(name->number); file != files->end()) {
      (text ? shard.text_embeddings : shard.image_embeddings) = file->second;
      kept.push_back(std::move(shard));
      continue;
    }
    const std::string fault = absl::StrCat(model.parent() / SplitNumber(model.name())->With(name->number),
                                           " is missing (", shard.tar, " needs it).");
    if (!context.config.skip_missing_shards()) return BadInput(fault, " Add it, or set ", kSkipCure, ".");
    LOG_FIRST_N(WARNING, 10) << fault << " That shard is left out.";
  }
  if (kept.empty()) return BadInput("no shard of data.url has a file in ", model.parent(), ". Check ", key, ".");
  tars = std::move(kept);
  return true;
}

}  // namespace dalle2
