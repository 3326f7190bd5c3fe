#include "dalle2/families/clip/clip_family.h"

#include "dalle2/base/status.h"
#include "dalle2/families/clip/clip_export.h"
#include "dalle2/model/clip/clip.h"
#include "dalle2/model/clip/towers.h"
#include "dalle2/text/clip_tokenizer.h"

namespace dalle2 {

ModelInputs ClipFamily::Inputs() const {
  return {.sample = {.context_length = config().clip().text().context_length(),
                     .tokenizer = &ClipTokenizer::BuiltIn(),
                     .always_tokens = true}};
}

absl::StatusOr<Task> ClipFamily::MakeModel(at::Device /*device*/) const {
  ASSIGN_OR_RETURN(const ClipConfig clip, ResolveClip(config().clip(), config().data().image_size()));
  const int64_t vocab_size = ClipTokenizer::BuiltIn().vocab_size();
  if (clip.text().vocab_size() != vocab_size)
    return BadInput("clip.text.vocab_size must be the tokenizer's, ", vocab_size, ". Leave it out.");
  Task task = {.config = config(),
               .network = BuildClip(clip, config().data().image_size()),
               .objective = std::make_shared<ContrastiveObjective>()};
  *task.config.mutable_clip() = clip;
  return task;
}

SamplingTraits ClipFamily::Traits() const { return {.role = SamplingTraits::Role::kClip}; }

const PythonFormat& ClipFamily::Python() const {
  static const ClipFormat format;
  return format;
}

}  // namespace dalle2
