#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace dalle2 {

inline constexpr std::string_view kUnreadFiles = "notes on what is not read";

// The name of a file or a field is anyone's bytes. This makes it one line of UTF-8, for a message.
std::string Printable(std::string_view bytes);

struct SkipCount {
  int64_t read = 0;  // Samples, whether they were then used or skipped.
  int64_t skipped = 0;

  void Add(const SkipCount& other) {
    read += other.read;
    skipped += other.skipped;
  }
};

// While it lives, it counts what its own thread reports to any SkipLog. A log's totals depend on how far other threads
// have read ahead, but the count of one window or one batch is a function of the data, so decisions use this.
class SkipCounter {
 public:
  SkipCounter();
  SkipCounter(const SkipCounter&) = delete;
  SkipCounter& operator=(const SkipCounter&) = delete;
  ~SkipCounter() = default;

  SkipCount count() const;
  void Exclude(const SkipCount& count) { start_.Add(count); }

 private:
  SkipCount start_;
};

// Warns of the first few faults of each kind, and counts all. A fault that is met again in a later epoch is listed
// once. Any thread may call it.
class SkipLog {
 public:
  struct Tally {
    int64_t count = 0;
    std::vector<std::string> first;  // Up to a thousand.
  };

  // `kind` is a plural, such as "unreadable pictures". `fault` names the place.
  void Note(std::string_view kind, std::string_view fault);
  // Notes captions with bytes that do not decode. Their samples are used all the same.
  void NoteUndecodable(std::string_view fault);

  // Notes anything else that the user should know and that skips no sample. `kind` is a plural too.
  void Remark(std::string_view kind, std::string_view text);

  // Counts a sample that was read, whether it is then used or skipped.
  void CountRead();
  SkipCount total() const { return {read_, skipped_}; }
  // An error if `count` has a thousand samples or more, and over the share `most` of them were skipped.
  absl::Status CheckShare(const SkipCount& count, double most) const;

  Tally Undecodable() const;
  std::map<std::string, Tally> Tallies() const;
  std::map<std::string, Tally> Remarks() const;
  // "unreadable pictures: 3 (first: ...); ...", or "".
  std::string Summary() const;

 private:
  // Adds the fault to the tally, and returns true, unless it has been met before.
  bool AddIfNew(std::string_view kind, std::string_view fault, Tally& tally) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<int64_t> read_ = 0;
  std::atomic<int64_t> skipped_ = 0;
  mutable absl::Mutex mutex_;
  std::map<std::string, Tally> tallies_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Tally> remarks_ ABSL_GUARDED_BY(mutex_);
  Tally undecodable_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> seen_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace dalle2
