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
  // Of a sample that is used all the same.
  void Remark(std::string_view text);

  // Counts a sample that was read, whether it is then used or skipped.
  void CountRead() { ++read_; }
  // An error if more than this share of a thousand or more samples had to be skipped.
  absl::Status CheckShare(double most) const;

  std::map<std::string, Tally> Tallies() const;
  // "unreadable pictures: 3 (first: ...); ...", or "".
  std::string Summary() const;

 private:
  std::atomic<int64_t> read_ = 0;
  std::atomic<int64_t> skipped_ = 0;
  std::atomic<int64_t> remarks_ = 0;
  mutable absl::Mutex mutex_;
  std::map<std::string, Tally> tallies_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> seen_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace dalle2
