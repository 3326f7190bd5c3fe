// The digest of a model's weights, which metrics.jsonl and the manifests record. See docs/faults.md.
//
// It is a sum modulo 2^64. Each element's bits, as a signed 32-bit integer, are multiplied by an odd key that depends
// on the tensor's name and on the element's position. A sum has no order, so the digests of any set of pieces add up to
// that of the whole, on any device. The keys are odd, so a single flipped bit always changes it. It is not a
// cryptographic hash. Runs have recorded it, so the formula must not change.
#pragma once

#include <cstdint>
#include <string>

#include "dalle2/base/torch.h"

namespace dalle2 {

// Of the float32 pieces that are named weights/*. It computes on their device, and waits for that once.
uint64_t DigestOfWeights(const Pieces& state);

// 16 hexadecimal digits. A JSON number would lose bits in most readers.
std::string DigestText(uint64_t digest);

}  // namespace dalle2
