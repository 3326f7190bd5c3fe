#include "dalle2/compat/unet_weights.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace dalle2 {

std::vector<int64_t> UnetPlaces(const TorchFile& file) {
  std::vector<int64_t> places;
  for (const auto& [key, value] : StateDictOf(file).entries) {
    std::string_view name = key->text;
    int64_t place = 0;
    if (absl::ConsumePrefix(&name, "unets.") && absl::ConsumeSuffix(&name, ".null_text_embed") &&
        absl::SimpleAtoi(name, &place))
      places.push_back(place);
  }
  std::ranges::sort(places);
  return places;
}

int64_t CountUnets(const TorchFile& file) { return std::ssize(UnetPlaces(file)); }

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
