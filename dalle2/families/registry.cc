#include "dalle2/families/registry.h"

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/families/clip/clip_family.h"
#include "dalle2/families/dalle/dalle_family.h"
#include "dalle2/families/decoder/decoder_family.h"
#include "dalle2/families/dit/dit_family.h"
#include "dalle2/families/imagen/imagen_family.h"
#include "dalle2/families/prior/prior_family.h"
#include "dalle2/families/vae/vae_family.h"

namespace dalle2 {
namespace {

class NoModel : public Family {
 public:
  using Family::Family;

  ModelInputs Inputs() const override { return {.sample = {.image_embed_dim = SampleSpec::kAsStored}}; }
  SamplingTraits Traits() const override { return {}; }

  absl::StatusOr<Task> MakeModel(at::Device /*device*/) const override {
    std::vector<std::string> names;
    std::ranges::transform(AllFamilies(), std::back_inserter(names), &Family::name);
    return BadInput("the config has no model. Add a section such as ", names[0], " { ... }. The models are ",
                    absl::StrJoin(names, ", "), ".");
  }
};

}  // namespace

std::shared_ptr<const Family> MakeFamily(const Config& config) {
  switch (config.model_case()) {
    case Config::kDecoder:
      return std::make_shared<DecoderFamily>(config);
    case Config::kPrior:
      return std::make_shared<PriorFamily>(config);
    case Config::kClip:
      return std::make_shared<ClipFamily>(config);
    case Config::kVae:
      return std::make_shared<VaeFamily>(config);
    case Config::kDalle:
      return std::make_shared<DalleFamily>(config);
    case Config::kImagen:
      return std::make_shared<ImagenFamily>(config);
    case Config::kDit:
      return std::make_shared<DitFamily>(config);
    case Config::MODEL_NOT_SET:
      break;
  }
  return std::make_shared<NoModel>(config);
}

std::vector<std::shared_ptr<const Family>> AllFamilies() {
  const auto* sections = Config::descriptor()->FindOneofByName("model");
  std::vector<std::shared_ptr<const Family>> families;
  for (int i = 0; i < sections->field_count(); ++i) {
    Config config;
    Config::GetReflection()->MutableMessage(&config, sections->field(i));
    families.push_back(MakeFamily(config));
  }
  return families;
}

}  // namespace dalle2
