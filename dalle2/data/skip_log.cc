#include "dalle2/data/skip_log.h"

#include <bit>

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

thread_local SkipCount count_of_this_thread;

}  // namespace

std::string Printable(std::string_view bytes) {
  std::string text = ToUtf8(ToCodePoints(CutText(bytes, 2000)));
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, '?');
  return text;
}

SkipCounter::SkipCounter() : start_(count_of_this_thread) {}

SkipCount SkipCounter::count() const {
  return {count_of_this_thread.read - start_.read, count_of_this_thread.skipped - start_.skipped};
}

bool SkipLog::AddIfNew(std::string_view kind, std::string_view fault, Tally& tally) {
  constexpr size_t kMostRemembered = 1 << 22;
  const uint64_t hash = Hash(Hash(0, kind), fault);
  if (seen_.contains(hash)) return false;
  if (seen_.size() < kMostRemembered) seen_.insert(hash);
  if (++tally.count <= 1000) tally.first.push_back(Printable(fault));
  return true;
}

void SkipLog::Note(std::string_view kind, std::string_view fault) {
  ++skipped_;
  ++count_of_this_thread.skipped;
  const absl::MutexLock lock(mutex_);
  Tally& tally = tallies_[std::string(kind)];
  if (!AddIfNew(kind, fault, tally) || tally.count > kWarnings) return;
  LOG(WARNING) << "skipping " << tally.first.back()
               << (tally.count == kWarnings ? absl::StrCat(". Further ", kind, " are only counted.") : ".");
}

void SkipLog::NoteUndecodable(std::string_view fault) {
  const absl::MutexLock lock(mutex_);
  if (!AddIfNew("undecodable captions", fault, undecodable_)) return;
  const int64_t count = undecodable_.count;
  if (count > kWarnings && !std::has_single_bit(static_cast<uint64_t>(count))) return;
  LOG(WARNING) << Printable(fault) << ". The samples are kept. Such captions and tables so far: " << WithCommas(count)
               << ".";
}

void SkipLog::Remark(std::string_view kind, std::string_view text) {
  const absl::MutexLock lock(mutex_);
  Tally& tally = remarks_[std::string(kind)];
  if (!AddIfNew(kind, text, tally)) return;
  if (tally.count > kWarnings && !std::has_single_bit(static_cast<uint64_t>(tally.count))) return;
  LOG(WARNING) << Printable(text) << "."
               << (tally.count > kWarnings ? absl::StrCat(" So far there are ", WithCommas(tally.count), " ", kind, ".")
                                           : "");
}

std::map<std::string, SkipLog::Tally> SkipLog::Remarks() const {
  const absl::MutexLock lock(mutex_);
  return remarks_;
}

void SkipLog::CountRead() {
  ++read_;
  ++count_of_this_thread.read;
}

SkipLog::Tally SkipLog::Undecodable() const {
  const absl::MutexLock lock(mutex_);
  return undecodable_;
}

absl::Status SkipLog::CheckShare(const SkipCount& count, double most) const {
  const int64_t skipped = count.skipped;
  const int64_t read = std::max(count.read, skipped);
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
