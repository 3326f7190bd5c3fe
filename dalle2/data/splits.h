// Which split a sample belongs to. It depends on a hash of what names the sample, and not on the seed, so all runs and
// all stages hold out the same samples.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "dalle2/config/data.pb.h"
#include "dalle2/data/split.h"

namespace dalle2 {

// A place is a number in [0, 1), and a split is a range [begin, end) of places.
double SplitPlace(uint64_t hash);
std::pair<double, double> SplitRange(Split split, const DataConfig::Splits& splits);
Split SplitAt(double place, const DataConfig::Splits& splits);

// Of an image in a folder, from its path within the folder.
double PlaceOfPath(std::string_view path);

// The splits of a data set that is stored in files of many samples, such as tars.
class FileSplits {
 public:
  // `ids` has the Shard::split_id of each file. Their number decides whole_files(), unless `rule` has a value at
  // `index`.
  FileSplits(std::vector<uint64_t> ids, const DataConfig::Splits& splits, const DataConfig::SplitRule& rule,
             int index = 0);

  // Whether all samples of a file are in one split.
  bool whole_files() const { return whole_files_; }
  Split Of(uint64_t id, std::string_view key) const;
  // The rule that keeps these splits, whichever files are added or removed.
  DataConfig::SplitRule Rule() const;

 private:
  DataConfig::Splits splits_;
  bool whole_files_;
};

// The split of each row of one file. Ranges of rows are [begin, end).
class RowSplits {
 public:
  RowSplits() = default;
  explicit RowSplits(Split of_all_rows) : of_all_rows_(of_all_rows) {}
  explicit RowSplits(std::vector<Split> of_each_row) : of_each_row_(std::move(of_each_row)) {}

  // The other rows are then in no split, not even kAll.
  void KeepOnly(std::vector<bool> rows) { kept_ = std::move(rows); }

  bool Has(Split split, int64_t row) const;
  int64_t Count(Split split, int64_t begin, int64_t end) const;
  // The row after the first `count` rows of the split from `begin` on, or `end`.
  int64_t After(Split split, int64_t count, int64_t begin, int64_t end) const;

 private:
  Split of_all_rows_ = Split::kAll;  // kAll: they are in whichever split is asked for.
  std::vector<Split> of_each_row_;
  std::vector<bool> kept_;  // If it is empty, all rows are kept.
};

}  // namespace dalle2
