#include "dalle2/encoders/frozen_dinov2.h"

#include <cmath>
#include <set>

#include "dalle2/base/status.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/io/formats/model_files.h"
#include "dalle2/nn/autocast.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

std::vector<std::string> ChooseFiles(const std::set<std::string>& names) {
  std::vector<std::string> chosen = ChooseWeightFiles(names);
  if (chosen.empty() || !names.contains("config.json")) return {};
  chosen.emplace_back("config.json");
  return chosen;
}

absl::StatusOr<Dinov2Shape> ReadShape(const Path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseShallowJson(DecodeText(text).text));
  try {
    if (json.value("model_type", "") != "dinov2" || json.value("use_swiglu_ffn", false) ||
        json.value("hidden_act", "gelu") != "gelu")
      return BadInput("it is not a DINOv2 of the small, base or large kind, and only those can be used.");
    const int64_t dim = GetInt(json.at("hidden_size"));
    const Dinov2Shape shape = {dim,
                               GetInt(json.at("num_hidden_layers")),
                               GetInt(json.at("num_attention_heads")),
                               dim * GetInt(json.value("mlp_ratio", nlohmann::json(4))),
                               GetInt(json.value("patch_size", nlohmann::json(14))),
                               GetInt(json.value("image_size", nlohmann::json(224))),
                               json.value("layer_norm_eps", 1e-6)};
    const auto [least, most] =
        std::minmax({dim, shape.layers, shape.heads, shape.ff_dim, shape.patch, shape.trained_size});
    if (least < 1 || most > 100'000 || shape.layers > 1000 || dim % shape.heads != 0 ||
        shape.patch > std::min<int64_t>(shape.trained_size, 224))
      return BadInput("it has a size that no DINOv2 can have.");
    return shape;
  } catch (const nlohmann::json::exception& error) {
    return BadInput("it is not the config of a DINOv2 (", error.what(), ").");
  }
}

}  // namespace

absl::StatusOr<Path> FrozenDinov2::Fetch(std::string_view key, const std::string& name, const EncoderConfig& encoder) {
  return FindPretrained(key, name, encoder, "", ChooseFiles);
}

absl::StatusOr<Dinov2Shape> FrozenDinov2::ShapeOf(EncoderConfig encoder) {
  for (const auto& [size, dim, layers] : {std::tuple{"small", 384, 12}, {"base", 768, 12}, {"large", 1024, 24}}) {
    if (encoder.dinov2() == absl::StrCat("facebook/dinov2-", size))
      return Dinov2Shape{dim, layers, dim / 64, int64_t{4} * dim, 14, 518, 1e-6};
  }
  encoder.set_offline(true);
  ASSIGN_OR_RETURN(const Path folder, Fetch("encoder.dinov2", encoder.dinov2(), encoder));
  return ReadShape(folder / "config.json");
}

absl::Status FrozenDinov2::CheckFits(const Dinov2Shape& shape, const RepaConfig& repa) {
  if (repa.feature_dim() != shape.dim) {
    return BadInput("encoder.dinov2's features have length ", shape.dim, ", and the model's repa.feature_dim is ",
                    repa.feature_dim(), ". Set that to ", shape.dim, ".");
  }
  if (repa.image_size() % shape.patch == 0) return absl::OkStatus();
  return BadInput("the model's repa.image_size is ", repa.image_size(), ", and encoder.dinov2 has patches of ",
                  shape.patch, " pixels. Set it to a multiple of that.");
}

absl::StatusOr<std::shared_ptr<const FrozenDinov2>> FrozenDinov2::Load(std::string_view key, const std::string& name,
                                                                       const EncoderConfig& encoder) {
  ASSIGN_OR_RETURN(const Path folder, Fetch(key, name, encoder));
  const absl::StatusOr<Dinov2Shape> shape = ReadShape(folder / "config.json");
  RETURN_IF_ERROR(At(absl::StrCat(key, ": ", (folder / "config.json").string()), shape.status()));
  std::shared_ptr<FrozenDinov2> frozen(new FrozenDinov2(*shape));
  ASSIGN_OR_RETURN(const TensorMap weights, ReadModelFolder(folder, [](std::string_view) { return true; }));
  const std::vector<NamedParameter> parameters = frozen->network_->Parameters();
  RETURN_IF_ERROR(BindWeights(parameters, weights, folder.string()));
  frozen->identity_ = Identity("DINOv2", name, FingerprintWeights(parameters, shape->heads));
  return frozen;
}

const Dinov2& FrozenDinov2::On(at::Device device) const {
  MoveWeights(network_->Parameters(), device);
  return *network_;
}

at::Tensor FrozenDinov2::PatchFeatures(const at::Tensor& images, int64_t size, at::ScalarType precision) const {
  const double side = static_cast<double>(size) / static_cast<double>(shape_.patch);
  const double stretch = std::sqrt(static_cast<double>(images.size(3)) / static_cast<double>(images.size(2)));
  const int64_t rows = std::max<int64_t>(std::llround(side / stretch), 1);
  const int64_t columns = std::max<int64_t>(std::llround(side * stretch), 1);
  const at::NoGradGuard no_grad;
  const AutocastScope autocast(images.device(), precision);
  return On(images.device()).PatchFeatures(AsRgb(images), rows, columns).to(at::kFloat);
}

}  // namespace dalle2
