#include "dalle2/families/imagen/trainer_file.h"

#include <cmath>

#include "dalle2/base/status.h"
#include "dalle2/compat/pickled_json.h"
#include "dalle2/compat/python_weights.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/imagen/imagen_run_json.h"
#include "dalle2/optim/adamw.h"

namespace dalle2 {
namespace {

// Null if it is no number.
Json Number(const Pickled& value) {
  if (value.kind == Pickled::Kind::kInteger) return value.integer;
  return value.kind == Pickled::Kind::kReal ? Json(value.real) : Json();
}

// The arguments that give ImagenTrainer these optimizers and schedules.
Json TrainerSection(const Pickled& root, size_t unets) {
  Json trainer = {{"use_ema", !root["ema"].entries.empty()}};
  for (size_t place = 0; place < unets; ++place) {
    const Pickled& group = root[absl::StrCat("optim", place)]["param_groups"].Item(0);
    const Pickled& scheduler = root[absl::StrCat("scheduler", place)];
    const Pickled& warmup = root[absl::StrCat("warmup", place)]["warmup_params"].Item(0);
    trainer["lr"].push_back(Number(scheduler.entries.empty() ? group["lr"] : scheduler["base_lrs"].Item(0)));
    trainer["eps"].push_back(Number(group["eps"]));
    trainer["warmup_steps"].push_back(Number(warmup["warmup_period"]));
    trainer["cosine_decay_max_steps"].push_back(Number(scheduler["T_max"]));
    trainer["beta1"] = Number(group["betas"].Item(0));
    trainer["beta2"] = Number(group["betas"].Item(1));
  }
  return trainer;
}

// Pydantic has filled in defaults, some of which Imagen then overruled.
void DropOverruledDefaults(Json& imagen) {
  for (Json& unet : imagen["unets"]) {
    if (!unet.is_object()) continue;
    unet.erase("text_embed_dim");
    unet.erase("channels");
  }
}

// The weights give the T5's width, so that the T5 itself need not be here.
void SetTextWidth(const TorchFile& file, Json& imagen) {
  const std::vector<int64_t> places = UnetPlaces(file);
  if (places.empty()) return;
  const Pickled& weight = StateDictOf(file)[absl::StrCat("unets.", places[0], ".text_to_cond.weight")];
  if (!TorchFile::IsTensor(weight)) {
    imagen.erase("text_encoder_name");
  } else if (const std::vector<int64_t> shape = TorchFile::Shape(weight); shape.size() == 2) {
    imagen["text_embed_dim"] = shape[1];
  }
}

}  // namespace

absl::StatusOr<Json> StoredImagenConfig(const TorchFile& file, std::vector<std::string>& notes) {
  const Pickled& root = file.root();
  if (root["imagen_params"].entries.empty()) return Json();
  ASSIGN_OR_RETURN(Json imagen, ConfigAsJson(root["imagen_params"]));
  if (!imagen["unets"].is_array()) return BadInput("imagen_params has no list of U-Nets.");
  DropOverruledDefaults(imagen);
  SetTextWidth(file, imagen);
  const bool has_optimizer = !root["optim0"].entries.empty();
  notes.push_back(absl::StrCat(
      "ImagenTrainer does not save its data, its batch size, its clipping or its EMA's settings",
      has_optimizer ? "" : ", and this file has no learning rate", ". The run has a batch of ", kBatchWithoutDataset,
      " on each rank, and Python's defaults. Overrides such as train.global_batch_size, optimizer.max_grad_norm and "
      "ema.beta give others."));
  const Json trainer = TrainerSection(root, imagen["unets"].size());
  const std::string& type = root["imagen_type"].text;
  if (type != "original" && type != "elucidated") return BadInput("imagen_type is neither original nor elucidated.");
  return Json{{"type", type}, {"imagen", imagen}, {"trainer", trainer}};
}

void CompareOptimizers(const Pickled& optimizer, const OptimizerConfig& config, int64_t step,
                       std::vector<std::string>& notes) {
  const Pickled& group = optimizer["param_groups"].Item(0);
  const auto compare = [&](std::string_view what, const Pickled& value, double ours) {
    const Json theirs = Number(value);
    if (theirs.is_null() || std::abs(theirs.get<double>() - ours) <= 1e-6 * std::abs(ours) + 1e-15) return;
    notes.push_back(absl::StrCat("Python's next step has ", what, " ", theirs.get<double>(),
                                 ", and the config's optimizer gives ", ours, "."));
  };
  compare("the learning rate", group["lr"], LearningRate(config, step + 1));
  compare("beta1", group["betas"].Item(0), config.beta1());
  compare("beta2", group["betas"].Item(1), config.beta2());
  compare("eps", group["eps"], config.eps());
  if (const Json decay = Number(group["weight_decay"]); decay.is_null() || decay == 0) {
    compare("the weight decay", group["weight_decay"], config.weight_decay());
  } else {
    notes.emplace_back("Python added its weight decay to the gradient. optimizer.weight_decay is decoupled instead.");
  }
  if (group["amsgrad"].integer != 0) notes.emplace_back("Python used AMSGrad, and training goes on with plain Adam.");
}

}  // namespace dalle2
