#include "dalle2/kernels/index_sum.h"

#include <bit>
#include <map>

namespace dalle2 {

IndexSum::IndexSum(const std::vector<std::vector<int64_t>>& sources, int64_t input_rows) {
  std::map<size_t, std::vector<size_t>> rows_by_count;
  for (size_t row = 0; row < sources.size(); ++row) rows_by_count[std::bit_ceil(sources[row].size())].push_back(row);
  std::vector<int64_t> gather;
  std::vector<int64_t> places(sources.size());
  int64_t place = 0;
  for (const auto& [count, rows] : rows_by_count) {
    groups_.push_back({std::ssize(rows), static_cast<int64_t>(count)});
    for (const size_t row : rows) {
      gather.insert(gather.end(), sources[row].begin(), sources[row].end());
      gather.insert(gather.end(), count - sources[row].size(), input_rows);
      places[row] = place++;
    }
  }
  gather_ = Constant(at::tensor(gather, at::kLong));
  places_ = Constant(at::tensor(places, at::kLong));
}

at::Tensor IndexSum::Apply(const at::Tensor& x) const {
  const at::Tensor& gather = gather_.On(x.device());
  if (groups_.back().sources == 1) return x.index_select(1, gather);
  const at::Tensor gathered = at::constant_pad_nd(x, {0, 0, 0, 1}).index_select(1, gather);
  Tensors sums;
  int64_t begin = 0;
  for (const auto& [rows, sources] : groups_) {
    sums.push_back(gathered.narrow(1, begin, rows * sources).unflatten(1, {rows, sources}).sum(2));
    begin += rows * sources;
  }
  return at::cat(sums, 1).index_select(1, places_.On(x.device()));
}

}  // namespace dalle2
