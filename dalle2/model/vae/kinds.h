#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/model/vae/vae.h"

namespace dalle2 {

// Checks the config. Its parameters have no values yet.
absl::StatusOr<std::unique_ptr<Vae>> MakeVae(const VaeConfig& config);

}  // namespace dalle2
