// What `inspect` finds in the samples' metadata: ranges to choose thresholds by, and what data.filter would drop.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "dalle2/data/filter.h"

namespace dalle2 {

// Any number of values in bounded memory. The ends are exact, and the quantiles between them have four digits.
class Distribution {
 public:
  void Add(double value);
  int64_t count() const { return count_; }
  // The value that this share of the others lie below. There must be one.
  double Quantile(double share) const;

 private:
  int64_t count_ = 0;
  double least_ = 0;
  double most_ = 0;
  std::map<double, int64_t> rounded_;
};

class MetadataSurvey {
 public:
  struct Dropped {
    std::string test;
    int64_t failed = 0;           // What it would drop if it were the only test.
    int64_t failed_no_other = 0;  // What would come back without it.
    int64_t missing = 0;          // Samples that have no value for it.
  };

  explicit MetadataSurvey(const DataConfig::Filter& filter);

  // Returns whether the sample passes.
  bool Add(const SampleMetadata& metadata);

  // All of these count the samples that do not pass too.
  int64_t samples() const { return samples_; }
  const Distribution& shorter_sides() const { return shorter_sides_; }
  const Distribution& aspect_ratios() const { return aspect_ratios_; }
  // Those that hold more numbers than text.
  std::map<std::string, Distribution> NumericFields() const;
  const std::vector<Dropped>& dropped() const { return dropped_; }

 private:
  struct Field {
    Distribution numbers;
    int64_t texts = 0;
    int64_t last_sample = 0;  // A table and a .json may both give it.
  };

  SampleFilter filter_;
  int64_t samples_ = 0;
  Distribution shorter_sides_;
  Distribution aspect_ratios_;
  std::map<std::string, Field> fields_;
  std::vector<Dropped> dropped_;
};

}  // namespace dalle2
