#include "dalle2/families/clip/clip_export.h"

#include <cmath>

namespace dalle2 {
namespace {

// OpenCLIP rounds the product of the width and this ratio down.
template <typename Tower>
double MlpRatio(const Tower& tower) {
  const double ratio = static_cast<double>(tower.mlp_width()) / tower.width();
  return ratio * tower.width() < tower.mlp_width() ? std::nextafter(ratio, INFINITY) : ratio;
}

}  // namespace

// The config has the form of an open_clip_config.json.
absl::StatusOr<ExportPlan> ClipFormat::PlanExport(const PlanRequest& request) const {
  const ClipConfig& clip = request.stages[0].clip();
  Json vision = FieldsAsJson(clip.vision(), {"heads", "mlp_width", "mean", "std"});
  vision["image_size"] = request.stages[0].data().image_size();
  vision["head_width"] = clip.vision().width() / clip.vision().heads();
  vision["mlp_ratio"] = MlpRatio(clip.vision());
  Json text = FieldsAsJson(clip.text(), {"mlp_width"});
  text["mlp_ratio"] = MlpRatio(clip.text());
  Json model = FieldsAsJson(clip, {});
  model["vision_cfg"] = vision;
  model["text_cfg"] = text;
  const Json preprocessing = FieldsAsJson(clip.vision(), {"width", "layers", "heads", "mlp_width", "patch_size"});
  return ExportPlan{.package = "open_clip_torch", .config = {{"model_cfg", model}, {"preprocess_cfg", preprocessing}}};
}

}  // namespace dalle2
