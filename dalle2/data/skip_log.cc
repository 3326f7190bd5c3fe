#include "dalle2/data/skip_log.h"

#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr int64_t kWarnings = 5;

// A file's name is anyone's bytes.
std::string Printable(std::string_view fault) {
  std::string text = ToUtf8(ToCodePoints(CutText(fault, 2000)));
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, '?');
  return text;
}

}  // namespace

void SkipLog::Note(std::string_view kind, std::string_view fault) {
  constexpr size_t kMostRemembered = 1 << 22;
  ++skipped_;
  const uint64_t hash = Hash(0, fault);
  const absl::MutexLock lock(mutex_);
  if (seen_.contains(hash)) return;
  if (seen_.size() < kMostRemembered) seen_.insert(hash);
  Tally& tally = tallies_[std::string(kind)];
  if (++tally.count <= 1000) tally.first.push_back(Printable(fault));
  if (tally.count > kWarnings) return;
  LOG(WARNING) << "skipping " << tally.first.back()
               << (tally.count == kWarnings ? absl::StrCat(". Further ", kind, " are only counted.") : ".");
}

void SkipLog::Remark(std::string_view text) {
  if (++remarks_ <= kWarnings) LOG(WARNING) << Printable(text);
}

absl::Status SkipLog::CheckShare(double most) const {
  const int64_t skipped = skipped_;
  const int64_t read = std::max<int64_t>(read_, skipped);
  if (read < 1000 || static_cast<double>(skipped) <= most * static_cast<double>(read)) return absl::OkStatus();
  return BadInput(
      WithCommas(skipped), " of the ", WithCommas(read), " samples that were read had to be skipped: ", Summary(),
      ". `dalle2 inspect` lists them. Mend the data, or raise data.max_skipped_share, which is ", most, ".");
}

std::map<std::string, SkipLog::Tally> SkipLog::Tallies() const {
  const absl::MutexLock lock(mutex_);
  return tallies_;
}

std::string SkipLog::Summary() const {
  return absl::StrJoin(Tallies(), "; ", [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.first, ": ", entry.second.count, " (first: ", entry.second.first[0], ")");
  });
}

}  // namespace dalle2
