#include "dalle2/data/splits.h"

#include <algorithm>

#include "dalle2/base/hash.h"

namespace dalle2 {
namespace {

// From this many files on, a split takes whole files, so that training reads no held-out bytes. With fewer, a file is
// too coarse: it may be a whole class.
constexpr size_t kFilesToSplitWhole = 100;

}  // namespace

double SplitPlace(uint64_t hash) { return UnitInterval(Hash(hash, "split")); }

std::pair<double, double> SplitRange(Split split, const DataConfig::Splits& splits) {
  if (split == Split::kVal) return {0, splits.val()};
  if (split == Split::kTest) return {splits.val(), splits.val() + splits.test()};
  return {split == Split::kTrain ? splits.val() + splits.test() : 0, 1};
}

Split SplitAt(double place, const DataConfig::Splits& splits) {
  if (place < splits.val()) return Split::kVal;
  return place < splits.val() + splits.test() ? Split::kTest : Split::kTrain;
}

double PlaceOfPath(std::string_view path) {
  const size_t name = path.rfind('/') + 1;
  return SplitPlace(Hash(Hash(0, path.substr(0, name)), path.substr(name)));
}

FileSplits::FileSplits(std::vector<uint64_t> ids, const DataConfig::Splits& splits, const DataConfig::SplitRule& rule,
                       int index)
    : splits_(splits) {
  if (index < rule.whole_files_size()) {
    whole_files_ = rule.whole_files(index);
    return;
  }
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  whole_files_ = ids.size() >= kFilesToSplitWhole;
  for (const Split split : {Split::kTrain, Split::kVal, Split::kTest}) {
    const auto [begin, end] = SplitRange(split, splits);
    const auto is_in_split = [&](uint64_t id) { return SplitAt(SplitPlace(id), splits) == split; };
    if (end > begin && std::ranges::none_of(ids, is_in_split)) whole_files_ = false;
  }
}

Split FileSplits::Of(uint64_t id, std::string_view key) const {
  return SplitAt(SplitPlace(whole_files_ ? id : Hash(id, key)), splits_);
}

DataConfig::SplitRule FileSplits::Rule() const {
  DataConfig::SplitRule rule;
  rule.add_whole_files(whole_files_);
  return rule;
}

bool RowSplits::Has(Split split, int64_t row) const {
  if (!kept_.empty() && !kept_[row]) return false;
  const Split own = of_each_row_.empty() ? of_all_rows_ : of_each_row_[row];
  return own == split || own == Split::kAll || split == Split::kAll;
}

int64_t RowSplits::Count(Split split, int64_t begin, int64_t end) const {
  if (!kept_.empty()) {
    int64_t count = 0;
    for (int64_t row = begin; row < end; ++row) count += Has(split, row) ? 1 : 0;
    return count;
  }
  if (of_each_row_.empty() || split == Split::kAll) return begin < end && Has(split, begin) ? end - begin : 0;
  return std::count(of_each_row_.begin() + begin, of_each_row_.begin() + end, split);
}

int64_t RowSplits::After(Split split, int64_t count, int64_t begin, int64_t end) const {
  if (of_each_row_.empty() && kept_.empty()) return std::min(begin + count, end);
  for (; count > 0 && begin < end; ++begin) count -= Has(split, begin) ? 1 : 0;
  return begin;
}

}  // namespace dalle2
