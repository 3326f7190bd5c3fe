#include "dalle2/data/skip_log.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"

namespace dalle2 {

void SkipLog::Note(std::string_view kind, std::string_view fault) {
  constexpr int64_t kWarnings = 5;
  constexpr size_t kMostRemembered = 1 << 22;
  const uint64_t hash = Hash(0, fault);
  const absl::MutexLock lock(mutex_);
  if (seen_.contains(hash)) return;
  if (seen_.size() < kMostRemembered) seen_.insert(hash);
  Tally& tally = tallies_[std::string(kind)];
  if (++tally.count > kWarnings) return;
  // A member's name is anyone's bytes.
  std::string text(fault);
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, '?');
  if (tally.count == 1) tally.first = text;
  LOG(WARNING) << "skipping " << text
               << (tally.count == kWarnings ? absl::StrCat(". Further ", kind, " are only counted.") : ".");
}

std::string SkipLog::Summary() const {
  const absl::MutexLock lock(mutex_);
  return absl::StrJoin(tallies_, "; ", [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.first, ": ", entry.second.count, " (first: ", entry.second.first, ")");
  });
}

}  // namespace dalle2
