#include "dalle2/data/shard_files.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/file_names.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Urls = std::vector<Url>;
using Series = std::map<int64_t, NumberedName>;  // Each name has its folder in `before`.

// With the numbers that are missing between its first and its last, or of the total that its names give.
Series Completed(Series series) {
  int64_t first = series.begin()->first;
  int64_t last = series.rbegin()->first;
  if (const int64_t total = series.begin()->second.total; total > 0 && last <= total && total < 1'000'000) {
    first = last == total && first > 0 ? 1 : 0;
    last = first + total - 1;
  } else if (last - first > 10 * std::ssize(series)) {
    return series;  // Numbers as sparse as dates or offsets are no sequence.
  }
  for (int64_t number = first; number <= last; ++number)
    series.emplace(number, (number == first ? series.begin() : series.find(number - 1))->second);
  return series;
}

class Lister {
 public:
  Lister(ShardFormat format, const DataContext& context)
      : format_(format), context_(context), storage_(context.storage) {}

  absl::StatusOr<Urls> Expand(std::string_view typed) const {
    Urls urls;
    // :: is also in IPv6 addresses, and may be in a command.
    const bool whole = typed.starts_with("pipe:") || absl::StrContains(typed, "://[");
    for (const std::string_view part : absl::StrSplit(typed, absl::MaxSplits("::", whole ? 0 : INT_MAX))) {
      ASSIGN_OR_RETURN(const Url url, Url::Parse(part));
      ASSIGN_OR_RETURN(const Urls names, url.is_local() && Exists(url.text()) ? Urls{url} : ExpandBraces(url, storage_));
      for (const Url& name : names) {
        ASSIGN_OR_RETURN(const Urls shards, ShardsAt(name));
        urls.insert(urls.end(), shards.begin(), shards.end());
      }
    }
    return urls;
  }

 private:
  bool IsShard(std::string_view name) const {
    return format_ == ShardFormat::kTar ? IsTarName(name) : IsParquetName(name);
  }

  // Shards that were found by listing should be numbered without a gap. Puts the missing ones in, to be reported.
  Urls WithGapsFilled(Urls found) const {
    std::map<std::pair<std::string, std::string>, Series> all_series;
    Series joined;
    for (const Url& url : found) {
      std::optional<NumberedName> name = context_.NumberIn(url.name());
      if (!name) continue;
      name->before.insert(0, url.text().substr(0, url.text().size() - url.name().size()));
      all_series[{name->before, name->after}].emplace(name->number, *name);
      joined.emplace(name->number, *name);
    }
    std::set<int64_t> totals;
    for (const Url& url : found) totals.insert(SplitNumber(url.name()).value_or(NumberedName()).total);
    if (totals.size() > 1 && !totals.contains(0)) {
      context_.NoteUnread(absl::StrCat(found[0].parent(), " has files of several series, of ",
                                       absl::StrJoin(totals, " and of "),
                                       ". All are read, so remove any that are left from an earlier version"));
    }
    const bool numbers_are_unique = joined.size() == found.size();
    if (all_series.size() == 1 && numbers_are_unique) {
      Urls all;
      for (const auto& [number, name] : Completed(joined)) all.push_back(found[0].WithText(name.With(number)));
      return all;
    }
    if (context_.config.order_version() == 1 || joined.empty()) return found;
    // One numbering may run through several folders.
    if (numbers_are_unique) all_series = {{{}, joined}};
    for (const auto& [pattern, series] : all_series) {
      for (const auto& [number, name] : Completed(series)) {
        if (!series.contains(number)) found.push_back(found[0].WithText(name.With(number)));
      }
    }
    return found;
  }

  absl::StatusOr<Urls> ReadList(const Url& list) const {
    ASSIGN_OR_RETURN(const std::string bytes, storage_.Read(list, 0, 1 << 30));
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

  // Notes the shards and images that are beside a folder's shards, or one level below them.
  absl::Status NoteOthers(const Url& folder, const std::vector<FolderEntry>& entries) const {
    int listed = 0;
    for (const FolderEntry& entry : entries) {
      if (entry.name.starts_with('.')) continue;
      if (!entry.is_folder && IsImageName(entry.name)) {
        context_.NoteUnread(
            absl::StrCat("images such as ", folder / entry.name, " are not read, since the folder holds shards"));
        break;
      }
      if (!entry.is_folder || ++listed > 16) continue;
      const absl::StatusOr<std::vector<FolderEntry>> below = storage_.List(folder / entry.name);
      if (absl::IsInvalidArgument(below.status())) continue;
      RETURN_IF_ERROR(below.status());
      if (std::ranges::any_of(*below, [&](const FolderEntry& file) { return !file.is_folder && IsShard(file.name); }) &&
          format_ == ShardFormat::kTar)
        context_.NoteUnread(
            absl::StrCat("the shards in ", folder / entry.name, " are not read. Add that folder to data.url after ::"));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Urls> ShardsInFolder(const Url& folder) const {
    ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, storage_.List(folder));
    // `datasets` puts the files of all its splits into one folder.
    const auto is_of_train = [&](const FolderEntry& entry) {
      return IsShard(entry.name) && entry.name.starts_with("train-");
    };
    const bool only_train = format_ == ShardFormat::kParquet && std::ranges::any_of(entries, is_of_train);
    Urls found;
    for (const FolderEntry& entry : entries) {
      if (entry.is_folder || !IsShard(entry.name)) continue;
      if (only_train && !is_of_train(entry)) {
        context_.NoteUnread(
            absl::StrCat(folder / entry.name,
                         " is not read, since it is not of the `train` split. data.url=DIR/*.parquet reads all"));
      } else {
        found.push_back(folder / entry.name);
      }
    }
    if (found.empty() && format_ == ShardFormat::kParquet &&
        std::ranges::count(entries, "data", &FolderEntry::name) > 0)
      return ShardsInFolder(folder / "data");
    RETURN_IF_ERROR(NoteOthers(folder, entries));
    return WithGapsFilled(found);
  }

  // The shards that one name without braces stands for.
  absl::StatusOr<Urls> ShardsAt(const Url& url) const {
    if (url.scheme() != Url::Scheme::kPipe && absl::EndsWithIgnoreCase(url.name(), ".txt")) return ReadList(url);
    if (!url.can_list()) return Urls{url};
    if (absl::StrContains(url.text(), '*')) {
      ASSIGN_OR_RETURN(const Urls found, Glob(url, storage_));
      return WithGapsFilled(found);
    }
    if (url.is_local() ? !IsFolder(url.text()) : IsShard(url.name())) return Urls{url};
    return ShardsInFolder(url);
  }

  const ShardFormat format_;
  const DataContext& context_;
  const Storage& storage_;
};

// The same for all names of one file.
std::string CanonicalName(const Url& url) {
  return url.is_local() ? Path(url.text()).lexically_normal().string() : url.text();
}

}  // namespace

absl::Status ReportMissing(std::string_view fault, std::string_view cure, const DataContext& context) {
  if (!context.config.skip_missing_shards())
    return BadInput(fault, ". ", cure, ", or set data.skip_missing_shards=true.");
  context.NoteUnread(absl::StrCat(fault, ". What is missing is left out"));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<ShardFile>> ListShardFiles(std::string_view typed, ShardFormat format,
                                                      const DataContext& context) {
  ASSIGN_OR_RETURN(const Urls urls, Lister(format, context).Expand(typed));
  ASSIGN_OR_RETURN(const auto infos, context.storage.StatAll(urls));
  std::set<std::string> folders;
  for (const Url& url : urls) {
    if (!url.is_local() || !folders.insert(url.parent().text()).second) continue;
    if (!Exists((url.parent() / kUnfinishedName).text())) continue;
    RETURN_IF_ERROR(ReportMissing(absl::StrCat("`dalle2 convert shards` has not finished ", url.parent()),
                                  "Run it again", context));
  }
  std::vector<ShardFile> files;
  std::map<uint64_t, int> times_seen;
  std::map<std::string, uint64_t> first_ids;
  for (size_t i = 0; i < urls.size(); ++i) {
    if (!infos[i]) {
      if (urls.size() == 1) return FileError("read", urls[i].Shown(), ENOENT);
      const std::string fault =
          absl::StrCat(urls[i], " is missing, of ", urls.size(), " shards that start with ", urls[0].name());
      RETURN_IF_ERROR(ReportMissing(fault, "Add it, fix the range", context));
      continue;
    }
    const std::optional<NumberedName> name = context.NumberIn(urls[i].name());
    const uint64_t label = name ? name->number : Hash(0, urls[i].name());
    const uint64_t id = Hash(label, times_seen[label]++);
    const uint64_t first_id = first_ids.emplace(CanonicalName(urls[i]), id).first->second;
    files.push_back({urls[i], id, context.config.order_version() == 1 ? id : first_id});
  }
  if (files.empty()) {
    return BadInput("there is no ", format == ShardFormat::kTar ? ".tar shard" : ".parquet file", " at ",
                    WithoutCredentials(typed), ".");
  }
  return files;
}

}  // namespace dalle2
