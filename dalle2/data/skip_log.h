#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"

namespace dalle2 {

// Warns of the first few faults of each kind, and counts all. A fault that is met again in a later epoch counts once.
// Any thread may call it.
class SkipLog {
 public:
  // `kind` is a plural, such as "unreadable pictures". `fault` names the place.
  void Note(std::string_view kind, std::string_view fault);

  // "unreadable pictures: 3 (first: ...); ...", or "".
  std::string Summary() const;

 private:
  struct Tally {
    int64_t count = 0;
    std::string first;
  };

  mutable absl::Mutex mutex_;
  std::map<std::string, Tally> tallies_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> seen_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace dalle2
