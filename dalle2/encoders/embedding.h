// `embed`: what a frozen model makes of a data set, in files with one number for each shard. A shard's last file
// appears whole, so a job that is started again does only what is missing or out of date.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct EmbedRequest {
  EncoderConfig encoder;  // It names one model: a CLIP, a T5 or a VAE.
  Path folder;
  // Rows at the places that the keys give, for a decoder. Otherwise clip-retrieval's folders, for a prior.
  bool ordered = false;
  bool text_encodings = false;  // Of each token, in place of CLIP's embedding of the text. Only if `ordered`.
  int64_t batch_size = 64;
  std::function<bool()> stop_requested;
  bool ordered_only_for_tars = false;  // The user chose no layout, so other data gets rows.
};

// Returns whether this rank has done its share. The ranks do not wait for one another, but at the start.
absl::StatusOr<bool> Embed(const Config& config, EmbedRequest request, const Job& job);

}  // namespace dalle2
