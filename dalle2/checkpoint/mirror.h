// A copy of a run's checkpoints and metrics in S3, for nodes whose disks do not outlive them. A checkpoint's manifest
// is uploaded last and deleted first, so one that has a manifest is whole.
#pragma once

#include <functional>
#include <future>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/transport/storage.h"

namespace dalle2 {

class Mirror {
 public:
  static absl::StatusOr<Mirror> Open(const Config& config, const Path& run_folder);

  // If the mirror is further than the run's folder, downloads its newest checkpoint, provided that `accept` agrees.
  absl::Status Restore(const std::function<absl::Status(const Manifest&)>& accept) const;

  // Copies that checkpoint in the background, unless the mirror has it.
  void Start(int64_t step);
  // Call it before the run's folder loses a checkpoint, and before this object moves.
  absl::Status Wait();

 private:
  Mirror(Url root, Path folder, Storage storage, int keep)
      : root_(std::move(root)), folder_(std::move(folder)), storage_(std::move(storage)), keep_(keep) {}

  Url UrlOf(int64_t step) const;
  // Newest first.
  absl::StatusOr<std::vector<int64_t>> Steps(bool only_whole) const;
  absl::Status Upload(int64_t step, const Path& metrics) const;
  absl::Status Prune(int64_t newest) const;

  Url root_;
  Path folder_;
  Storage storage_;
  int keep_;
  std::future<absl::Status> upload_;
};

}  // namespace dalle2
