// `embed`: CLIP's embeddings of a data set, as float16 files with one number for each shard. A shard's image file
// appears last and whole, so a job that is started again does only what is missing.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct EmbedRequest {
  Path folder;
  // Rows at the places that the keys give, for a decoder. Otherwise clip-retrieval's folders, for a prior.
  bool ordered = false;
  bool text_encodings = false;  // Of each token, in place of the text's embedding. Only if `ordered`.
  int64_t batch_size = 64;
  std::function<bool()> stop_requested;
};

// Returns whether this rank has done its share. The ranks do not wait for one another, but at the start.
absl::StatusOr<bool> Embed(const Config& config, const EmbedRequest& request, const Job& job);

}  // namespace dalle2
