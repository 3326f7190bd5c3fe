// The VAE that encoder.vae names, for inference.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/families/family.h"
#include "dalle2/io/file.h"
#include "dalle2/model/vae/vae.h"

namespace dalle2 {

class FrozenVae {
 public:
  // `run_folder` is that of the run whose config names it.
  static absl::StatusOr<std::shared_ptr<const FrozenVae>> Load(const std::string& name, const Path& run_folder);

  // Of the run that trained or imported it.
  const Config& config() const { return config_; }
  const FrozenModel& identity() const { return identity_; }
  const Vae::Shape& shape() const { return vae_->shape(); }
  TensorMap weights() const;

  // It moves to the device when it is first used.
  const Vae& On(at::Device device) const;
  // The same, for a run in that precision. On a GPU in bf16 the encoder's convolutions are bf16 too. All else is fp32:
  // fp16 could overflow, and a CPU would gain little.
  const Vae& ForEncoding(at::Device device, at::ScalarType precision) const;

  // Whether the family's model can use it. An error says what to set.
  absl::Status CheckFits(const Family& family) const;

 private:
  FrozenVae() = default;

  Config config_;
  std::unique_ptr<Vae> vae_;
  FrozenModel identity_;
};

}  // namespace dalle2
