#include "dalle2/compat/unet_weights.h"

namespace dalle2 {

int64_t CountUnets(const TorchFile& file) {
  const Pickled& model = file.root()["model"].entries.empty() ? file.root() : file.root()["model"];
  return std::ranges::count_if(model.entries, [](const auto& entry) {
    return entry.first->text.starts_with("unets.") && entry.first->text.ends_with(".null_text_embed");
  });
}

PythonNames UnetNames(int64_t stage, Shapes unused) {
  return {.prefix = absl::StrCat("unets.", stage, "."),
          .ema_prefix = absl::StrCat(stage, ".ema_model."),
          .schedule = absl::StrCat("noise_schedulers.", stage, "."),
          .optimizer = absl::StrCat("optim", stage),
          .steps = "steps",
          .stage = stage,
          .unused = std::move(unused)};
}

TensorMap UnetStateDict(const PythonNames& names, const TensorMap& weights) {
  TensorMap state;
  for (const auto& [name, shape] : names.unused) state[names.prefix + name] = at::zeros(shape);
  for (const auto& [name, tensor] : weights) state[names.prefix + name] = tensor;
  return state;
}

}  // namespace dalle2
