#include "dalle2/data/identity.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "crc32c/crc32c.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"

namespace dalle2 {
namespace {

// 0 is unknown.
bool Differ(uint64_t a, uint64_t b) { return a != 0 && b != 0 && a != b; }

bool IsOfFolder(const DataPart& part) { return part.has_images(); }

}  // namespace

Likeness Compare(const DataPart& before, const DataPart& now) {
  if (before.names() != now.names() || Differ(before.bytes(), now.bytes()) || Differ(before.sizes(), now.sizes()))
    return Likeness::kChanged;
  return now.stamp() != 0 && now.stamp() == before.stamp() ? Likeness::kSame : Likeness::kInDoubt;
}

std::string DescribeChange(const DataPart& before, const DataPart& now) {
  if (IsOfFolder(now)) {
    const std::string example = now.newest().empty() ? ""
                                                     : absl::StrCat(" (of the files that may be affected, ",
                                                                    now.newest(), " was written last)");
    return absl::StrCat(before.names() == now.names() ? "images or captions were edited or deleted"
                                                      : "images were added, removed or renamed",
                        example);
  }
  if (!Differ(before.bytes(), now.bytes())) return absl::StrCat(now.name(), " has other contents");
  return absl::StrCat(now.name(), " has ", WithCommas(now.bytes()), " bytes, and had ", WithCommas(before.bytes()));
}

std::string JoinChanges(const std::vector<std::string>& changes) {
  const int64_t shown = std::min<int64_t>(std::ssize(changes), 3);
  const std::string first = absl::StrJoin(changes.begin(), changes.begin() + shown, "; ");
  return shown == std::ssize(changes) ? first : absl::StrCat(first, "; and ", std::ssize(changes) - shown, " more");
}

absl::StatusOr<std::vector<DataPart>> StampParts(const Layout& layout, const std::vector<Shard>& parts, bool thorough) {
  constexpr int64_t kMostImages = 1 << 17;
  std::vector<DataPart> stamps;
  int64_t images = 0;
  for (const Shard& part : parts) {
    ASSIGN_OR_RETURN(DataPart stamp, layout.Stamp(part, /*only_names=*/!thorough && images >= kMostImages));
    stamp.set_id(part.id);
    if (!IsOfFolder(stamp)) stamp.set_name(part.name);
    images += stamp.images();
    stamps.push_back(std::move(stamp));
  }
  return stamps;
}

absl::StatusOr<std::vector<std::string>> FindChanges(const Layout& layout, const std::vector<PartPair>& pairs,
                                                     bool moved, const DataConfig& config) {
  std::vector<std::string> changes;
  std::vector<const PartPair*> in_doubt;
  int64_t cost = 0;
  for (const PartPair& pair : pairs) {
    const Likeness likeness = Compare(pair.before, pair.now);
    if (likeness == Likeness::kChanged) changes.push_back(DescribeChange(pair.before, pair.now));
    if (likeness != Likeness::kInDoubt) continue;
    in_doubt.push_back(&pair);
    const bool size_is_known = pair.before.bytes() > 0 || pair.now.bytes() > 0;
    cost += size_is_known ? std::max(CostOfReading(pair.before), CostOfReading(pair.now)) : CountingBudget(config) + 1;
  }
  if (!changes.empty()) return changes;

  std::vector<Likeness> found(in_doubt.size(), Likeness::kInDoubt);
  const int64_t to_read = cost <= CountingBudget(config) ? std::ssize(in_doubt) : 0;
  RETURN_IF_ERROR(ForEachInParallel(to_read, kWaitingThreads, [&](int64_t i) -> absl::Status {
    ASSIGN_OR_RETURN(const uint64_t before, in_doubt[i]->digest_before());
    if (before == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const uint64_t now, layout.Digest(in_doubt[i]->shard));
    if (now != 0) found[i] = now == before ? Likeness::kSame : Likeness::kChanged;
    return absl::OkStatus();
  }));
  std::vector<std::string> rewritten;
  for (size_t i = 0; i < in_doubt.size(); ++i) {
    const PartPair& pair = *in_doubt[i];
    if (found[i] == Likeness::kChanged) changes.push_back(DescribeChange(pair.before, pair.now));
    if (found[i] == Likeness::kInDoubt && !moved && Differ(pair.before.stamp(), pair.now.stamp()))
      rewritten.push_back(IsOfFolder(pair.now) ? pair.now.newest() : pair.now.name());
  }
  LOG_IF(WARNING, !rewritten.empty()) << "files of data.url were written again, with the same sizes: "
                                      << JoinChanges(rewritten)
                                      << ". They are taken to be copies. The data is too large to compare.";
  return changes;
}

int64_t CountingBudget(const DataConfig& config) { return std::llround(config.max_counted_gib() * (1 << 30)); }

int64_t CostOfReading(const DataPart& part) { return std::max<int64_t>(part.bytes(), 1 << 20); }

std::string LocationOf(const DataConfig::Source& source) {
  const std::string& url = source.url();
  if (url.starts_with("pipe:") || absl::StrContains(url, "://")) return WithoutCredentials(url);
  std::error_code error;
  return (std::filesystem::absolute(url, error) / "").lexically_normal();
}

uint64_t Fingerprint(const DataIdentity& identity) {
  uint64_t hash = 0;
  for (const DataIdentity::Source& source : identity.sources()) {
    for (const DataPart& part : source.parts()) hash = Hash(Hash(Hash(hash, part.id()), part.names()), part.bytes());
  }
  return hash;
}

DataConfig WithSplitRules(DataConfig config, const DataIdentity& identity) {
  for (int i = 0; i < std::min(identity.sources_size(), std::max(config.sources_size(), 1)); ++i) {
    const DataConfig::SplitRule& rule = identity.sources(i).split_rule();
    if (rule.ByteSizeLong() == 0) continue;
    *(config.sources().empty() ? config.mutable_split_rule() : config.mutable_sources(i)->mutable_split_rule()) = rule;
  }
  return config;
}

void ClearSplitRules(DataConfig& config) {
  config.clear_split_rule();
  for (DataConfig::Source& source : *config.mutable_sources()) source.clear_split_rule();
}

absl::StatusOr<DataPart> StampOfFiles(const std::vector<Url>& files, const Storage& storage) {
  DataPart part;
  for (const Url& file : files) {
    if (file.empty()) continue;
    ASSIGN_OR_RETURN(const std::optional<FileInfo> info, storage.Stat(file));
    if (!info) return FileError("read", file.Shown(), ENOENT);
    part.set_bytes(part.bytes() + info->bytes);
    if (info->stamp != 0) part.set_stamp(Hash(part.stamp(), info->stamp));
    if (file.is_local() && !part.has_newest()) part.set_newest(file.text());
  }
  return part;
}

absl::StatusOr<uint64_t> DigestOfFiles(const std::vector<Url>& files, const Storage& storage) {
  Digester digester;
  std::vector<char> block(64 << 10);
  for (const Url& file : files) {
    if (file.empty()) continue;
    ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, storage.Open(file));
    for (int64_t count = 1; count > 0;) {
      ASSIGN_OR_RETURN(count, stream->Read(block));
      digester.Add({block.data(), static_cast<size_t>(count)});
    }
  }
  return digester.digest();
}

void Digester::Add(std::string_view bytes) {
  checksum_ = crc32c::Extend(checksum_, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  bytes_ += std::ssize(bytes);
}

uint64_t Digester::digest() const { return Hash(checksum_, bytes_) | 1; }

}  // namespace dalle2
