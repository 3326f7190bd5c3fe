#include "dalle2/nn/frozen.h"

#include "absl/strings/str_join.h"
#include "crc32c/crc32c.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"

namespace dalle2 {

absl::Status BindWeights(const std::vector<NamedParameter>& parameters, const TensorMap& weights,
                         std::string_view file) {
  for (const auto& [name, parameter] : parameters) {
    const auto found = weights.find(name);
    if (found == weights.end() || found->second.sizes() != parameter->shape) {
      return BadInput(file, " has no ", name, " of shape [", absl::StrJoin(parameter->shape, ", "),
                      "], which its config needs.");
    }
    parameter->value = found->second.contiguous();
  }
  return absl::OkStatus();
}

uint64_t FingerprintWeights(const std::vector<NamedParameter>& parameters, uint64_t seed) {
  std::map<std::string, uint32_t> sums;
  for (const auto& [name, parameter] : parameters)
    sums[name] = crc32c::Crc32c(static_cast<const char*>(parameter->value.data_ptr()), parameter->value.nbytes());
  for (const auto& [name, sum] : sums) seed = Hash(Hash(seed, name), sum);
  return seed;
}

void CastForProducts(const std::vector<NamedParameter>& parameters, at::ScalarType type) {
  for (const auto& [name, parameter] : parameters) {
    if (!parameter->only_in_products) continue;
    const bool is_filter = parameter->value.dim() == 4;
    parameter->value = parameter->value.to(type, /*non_blocking=*/false, /*copy=*/false,
                                           is_filter ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Preserve);
  }
}

void MoveWeights(const std::vector<NamedParameter>& parameters, at::Device device, at::ScalarType type) {
  for (const auto& [name, parameter] : parameters) {
    at::Tensor& value = parameter->value;
    if (value.dim() > 1) value = value.to(type);
    if (value.device() != device) value = ToDevice(value, device);
  }
}

}  // namespace dalle2
