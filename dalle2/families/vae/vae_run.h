// Builds the VAE of a run that trained or imported one, for use as a frozen encoder.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/model/vae/vae.h"

namespace dalle2 {

// Its parameters have no values yet.
absl::StatusOr<std::unique_ptr<Vae>> VaeOfConfig(const Config& config);

}  // namespace dalle2
