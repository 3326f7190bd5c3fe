#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// As torch.autocast. With kFloat it does nothing. Scopes do not nest.
class AutocastScope {
 public:
  AutocastScope(at::Device device, at::ScalarType precision) : type_(device.type()) {
    if (precision == at::kFloat) return;
    at::autocast::set_autocast_dtype(type_, precision);
    at::autocast::set_autocast_enabled(type_, true);
    // Cached casts would outlive the weights' update, and one made without gradients would cut the next pass's.
    at::autocast::set_autocast_cache_enabled(false);
  }
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope() { at::autocast::set_autocast_enabled(type_, false); }

 private:
  at::DeviceType type_;
};

}  // namespace dalle2
