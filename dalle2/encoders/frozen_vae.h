// The VAE that encoder.vae names, for inference.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/families/family.h"
#include "dalle2/io/file.h"
#include "dalle2/model/vae/autoencoder_kl.h"
#include "dalle2/model/vae/vae.h"

namespace dalle2 {

class FrozenVae {
 public:
  // `run_folder` is that of the run whose config names it. Of `encoder`, only the settings for the hub count.
  static absl::StatusOr<std::shared_ptr<const FrozenVae>> Load(const std::string& name, const Path& run_folder,
                                                               const EncoderConfig& encoder = {});
  // The folder with its config.json and weights, if `name` is a VAE of diffusers. One on the hub is downloaded.
  static absl::StatusOr<std::optional<Path>> Fetch(const std::string& name, const EncoderConfig& encoder);
  // Without its weights or a network: from its name if that is one of Stability's, or else from its folder or the
  // cache. Nothing if it is no VAE of diffusers.
  static absl::StatusOr<std::optional<AutoencoderKlConfig>> SizesOf(EncoderConfig encoder);

  // Of the run that trained or imported it. It is empty for a VAE of diffusers.
  const Config& config() const { return config_; }
  // These two are only for a VAE of diffusers. The folder has its config.json.
  const std::optional<AutoencoderKlConfig>& diffusers_config() const { return diffusers_config_; }
  const Path& diffusers_folder() const { return diffusers_folder_; }
  const FrozenModel& identity() const { return identity_; }
  const Vae::Shape& shape() const { return vae_->shape(); }
  TensorMap weights() const;

  // It moves to the device when it is first used.
  const Vae& On(at::Device device) const;
  // The same, for a run in that precision. On a GPU in bf16 the encoder's convolutions are bf16 too. All else is fp32:
  // fp16 could overflow, and a CPU would gain little.
  const Vae& ForEncoding(at::Device device, at::ScalarType precision) const;

  // Whether the family's model can use it. An error says what to set.
  absl::Status CheckFits(const Family& family) const { return CheckFits(shape(), family); }
  static absl::Status CheckFits(const Vae::Shape& shape, const Family& family);

 private:
  FrozenVae() = default;

  absl::Status LoadRun(const std::string& name, const Path& run_folder);
  absl::Status LoadDiffusers(const std::string& name, const Path& folder);

  Config config_;
  std::optional<AutoencoderKlConfig> diffusers_config_;
  Path diffusers_folder_;
  std::unique_ptr<Vae> vae_;
  FrozenModel identity_;
};

}  // namespace dalle2
