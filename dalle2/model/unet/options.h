// Defaults and rules of UnetConfig that its schema cannot state. The templates also serve Imagen's U-Net.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/status.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// `config` with every default written out and every list "for each level" at full length.
// An error's message starts with the field's name, here and below.
absl::StatusOr<UnetConfig> ResolveUnet(UnetConfig config);

// The channels of each convolution of a cross-embedding, smallest kernel first: a half, a quarter, ... and the rest.
std::vector<int64_t> CrossEmbedWidths(int64_t channels, int kernels);

absl::Status CheckKernels(std::string_view name, const google::protobuf::RepeatedField<int32_t>& kernels, int stride,
                          int64_t channels);

// `status` with the section's key before the field's.
inline absl::Status Under(std::string_view section, const absl::Status& status) {
  return status.ok() ? status : BadInput(section, status.message());
}

template <typename T>
absl::Status ForEachLevel(std::string_view name, google::protobuf::RepeatedField<T>& list, T usual, int levels) {
  if (list.size() > 1 && list.size() != levels) {
    return BadInput(name, " has ", list.size(), " values and dim_mults has ", levels, ". Give one, or one for each.");
  }
  const T fill = list.empty() ? usual : list[0];
  list.Resize(levels, fill);
  return absl::OkStatus();
}

// The widths and the kernels.
template <typename Options>
absl::Status ResolveConvolutions(Options& config) {
  const auto default_to = [](auto* list, std::initializer_list<int32_t> values) {
    if (list->empty()) list->Assign(values.begin(), values.end());
    return list;
  };
  default_to(config.mutable_dim_mults(), {1, 2, 4, 8});
  std::ranges::sort(*default_to(config.mutable_init_cross_embed_kernel_sizes(), {3, 7, 15}));
  std::ranges::sort(*default_to(config.mutable_cross_embed_downsample_kernel_sizes(), {2, 4}));
  if (!config.has_init_dim()) config.set_init_dim(config.dim());
  if (!config.has_cond_dim()) config.set_cond_dim(config.dim());
  if (config.dim_mults_size() > 14)
    return BadInput("dim_mults has ", config.dim_mults_size(), " levels, and no image can be halved that often.");
  if (config.init_cross_embed()) {
    RETURN_IF_ERROR(
        CheckKernels("init_cross_embed_kernel_sizes", config.init_cross_embed_kernel_sizes(), 1, config.init_dim()));
  } else if (config.init_conv_kernel_size() % 2 == 0) {
    return BadInput("init_conv_kernel_size must be odd.");
  }
  if (config.final_conv_kernel_size() % 2 == 0) return BadInput("final_conv_kernel_size must be odd.");
  if (!config.cross_embed_downsample()) return absl::OkStatus();
  return CheckKernels("cross_embed_downsample_kernel_sizes", config.cross_embed_downsample_kernel_sizes(), 2,
                      int64_t{config.dim()} * std::ranges::min(config.dim_mults()));
}

// The image's side must be a multiple of this.
template <typename Options>
int64_t SizeMultiple(const Options& resolved) {
  return int64_t{1} << (resolved.dim_mults_size() - (resolved.memory_efficient() ? 0 : 1));
}

// Of the images and the crops of the model in `section`, whose U-Net sees one place for each `stride` pixels.
template <typename Model>
absl::Status CheckSizes(const std::string& section, const Model& config, int64_t image_size, int64_t stride = 1) {
  if (image_size < 1) return BadInput("data.image_size is not set. Give the images' side in pixels.");
  const int64_t multiple = SizeMultiple(config.unet()) * stride;
  for (const auto& [key, size] : {std::pair<std::string, int64_t>{"data.image_size", image_size},
                                  {section + ".upsampler.crop_size", config.upsampler().crop_size()}}) {
    if (size % multiple == 0) continue;
    return BadInput(key, " is ", size, ", and this U-Net needs a multiple of ", multiple, ". Change it, or shorten ",
                    section, ".unet.dim_mults.");
  }
  if (config.has_upsampler() && (!config.upsampler().has_from_size() || config.upsampler().from_size() > image_size))
    return BadInput(section,
                    ".upsampler.from_size must be set to the pixels of the stage before, at most data.image_size.");
  if (config.upsampler().crop_size() > image_size)
    return BadInput(section, ".upsampler.crop_size is ", config.upsampler().crop_size(),
                    ". It must be at most data.image_size.");
  return absl::OkStatus();
}

}  // namespace dalle2
