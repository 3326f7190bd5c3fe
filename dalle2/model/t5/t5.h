// The encoder of T5 (Raffel et al., 2020) and of its version 1.1, with the names that `transformers` gives it.
#pragma once

#include "dalle2/nn/network.h"

namespace dalle2 {

struct T5Shape {
  int64_t vocab_size;
  int64_t dim;
  int64_t heads;
  int64_t head_dim;
  int64_t ff_dim;
  int64_t layers;
  int64_t buckets;
  int64_t max_distance;
  double epsilon;
  bool gated;  // GEGLU in place of ReLU.
};

// It reads `tokens`, in which 0 pads, and writes `text_encodings`, [batch, tokens, dim], with zeros for the padding.
Network BuildT5(const T5Shape& shape);

}  // namespace dalle2
