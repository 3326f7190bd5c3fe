// The transformer of DALLE-pytorch 1.6.6 as a list of blocks, with its parameters' names. It reads
//   tokens         int64 [batch, count]: a part of the sequence, with the image's tokens counted from 0
//   what PassInputs gives
// and writes
//   text_logits    [batch, up to text_seq_len, num_text_tokens + text_seq_len]
//   image_logits   [batch, up to the image's tokens, num_image_tokens]
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// Checks the config, and writes out the lists that are cycled over the layers. An error names the key.
absl::StatusOr<DalleConfig> ResolveDalle(DalleConfig config);

Network BuildDalle(const DalleConfig& resolved);

struct Span {
  int64_t first = 0;   // The position of the first token. Those before it are in the caches.
  int64_t wanted = 0;  // Logits are computed from this position on.
  bool caches = false;

  at::Tensor AsInput() const { return at::tensor({first, wanted, int64_t{caches ? 1 : 0}}); }
};

// `span`, which stays on the host, and empty caches. The blocks fill those in place, if the span says so.
TensorMap PassInputs(const DalleConfig& resolved, const Span& span, at::Device device);

// The further names under which Python's state_dict has a shared parameter, each with the parameter's own.
std::map<std::string, std::string> DalleAliases(const DalleConfig& resolved);

}  // namespace dalle2
