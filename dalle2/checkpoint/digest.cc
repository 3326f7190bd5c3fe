#include "dalle2/checkpoint/digest.h"

#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"

namespace dalle2 {
namespace {

// An element's key is the product of its row's and its column's, so that the host makes few keys.
constexpr int64_t kColumns = 1024;
// This many elements take 12 MiB of temporary memory.
constexpr int64_t kElementsAtOnce = 1 << 20;

// int64 [count], for the indices from `first` on.
at::Tensor OddKeys(uint64_t seed, int64_t first, int64_t count, at::Device device) {
  const at::Tensor keys = at::empty({count}, at::kLong);
  auto* out = keys.data_ptr<int64_t>();
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int64_t>(Hash(seed, first + i) | 1U);
  return ToDevice(keys, device);
}

// `values` are the elements from position `begin` on. ATen's integer arithmetic wraps around.
at::Tensor KeyedSum(const at::Tensor& values, uint64_t seed, int64_t begin, const at::Tensor& column_keys) {
  const int64_t before = begin % kColumns;
  const int64_t rows = (before + values.numel() + kColumns - 1) / kColumns;
  const int64_t after = rows * kColumns - before - values.numel();
  const at::Tensor bits = at::constant_pad_nd(values.view(at::kInt), {before, after}).view({rows, kColumns});
  const at::Tensor row_sums = bits.to(at::kLong).mul_(column_keys).sum(1);
  return (row_sums * OddKeys(seed, begin / kColumns, rows, values.device())).sum();
}

}  // namespace

uint64_t DigestOfWeights(const Pieces& state) {
  at::Tensor column_keys;
  at::Tensor total;
  for (const Piece& piece : state) {
    if (!piece.name.starts_with("weights/")) continue;
    const at::Tensor values = piece.values.flatten();
    if (!total.defined()) {
      column_keys = OddKeys(0, 0, kColumns, values.device());
      total = at::zeros({}, column_keys.options());
    }
    for (int64_t done = 0; done < values.numel(); done += kElementsAtOnce) {
      const at::Tensor chunk = values.slice(0, done, done + kElementsAtOnce);
      total += KeyedSum(chunk, Hash(0, piece.name), piece.begin + done, column_keys);
    }
  }
  return total.defined() ? total.item<int64_t>() : 0;
}

std::string DigestText(uint64_t digest) { return absl::StrFormat("%016x", digest); }

}  // namespace dalle2
