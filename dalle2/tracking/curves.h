// A run's metrics in bounded memory, however many steps it has.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "dalle2/tracking/metrics_reader.h"

namespace dalle2 {

class Curve {
 public:
  struct Point {
    double step;
    double value;
  };

  void Add(int64_t step, double value);
  // At most a thousand, of which each but the last is the mean of equally many values.
  const std::vector<Point>& points() const { return points_; }
  double last() const { return last_; }

 private:
  std::vector<Point> points_;
  int64_t each_ = 1;
  int64_t in_last_ = 1;
  double last_ = 0;
};

struct Curves {
  // Also derives `data_wait_share`: the share of the time since the line before that went into waiting for data.
  void Add(const LoggedStep& logged);

  std::map<std::string, Curve> by_name;
  int64_t step = 0;
  // Whether the last validation lacked val_loss_ema. An amendment may have turned the EMA off, and its curve is old.
  bool ema_is_off = false;
};

}  // namespace dalle2
