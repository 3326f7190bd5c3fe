// What servers have said about remote files: sizes, listings, and the headers that are read when data is opened. Each
// question is asked once. Rank 0 opens the data first and sends its catalog to the other ranks, so the requests at the
// start of a job do not grow with the number of ranks. Any thread may call it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {

class Catalog {
 public:
  struct Answer {
    std::vector<FolderEntry> entries;
    std::string contents;
  };

  std::optional<Answer> Find(const std::string& question) const;
  void Add(const std::string& question, Answer answer);

  // Contents are kept only between these two calls, and only up to a limit.
  void StartKeepingContents();
  std::string StopAndSerialize();

  void Merge(const std::string& serialized);

 private:
  mutable absl::Mutex mutex_;
  std::map<std::string, Answer> answers_ ABSL_GUARDED_BY(mutex_);
  int64_t room_for_contents_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace dalle2
