// Weights that come from a file, and are not trained.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

// Gives each parameter the tensor of its name. The error names one that `file` lacks, or has in another shape.
absl::Status BindWeights(const std::vector<NamedParameter>& parameters, const TensorMap& weights,
                         std::string_view file);

// Of their names and their values, which must be on the host.
uint64_t FingerprintWeights(const std::vector<NamedParameter>& parameters, uint64_t seed);

// Casts those that are only_in_products once, as autocast would at each use, and makes them channels-last.
void CastForProducts(const std::vector<NamedParameter>& parameters, at::ScalarType type);

// Those of two or more dimensions also get that type.
void MoveWeights(const std::vector<NamedParameter>& parameters, at::Device device, at::ScalarType type = at::kFloat);

}  // namespace dalle2
