#include "dalle2/tasks/clip_task.h"

#include "dalle2/base/status.h"
#include "dalle2/model/clip/clip.h"
#include "dalle2/model/clip/towers.h"
#include "dalle2/tasks/feed.h"
#include "dalle2/text/clip_tokenizer.h"

namespace dalle2 {

SampleSpec SpecOf(const ClipConfig& config) {
  return {
      .context_length = config.text().context_length(), .tokenizer = &ClipTokenizer::BuiltIn(), .always_tokens = true};
}

absl::StatusOr<Task> MakeClipTask(const Config& config, at::Device /*device*/) {
  ASSIGN_OR_RETURN(const ClipConfig clip, ResolveClip(config.clip(), config.data().image_size()));
  const SampleSpec spec = SpecOf(clip);
  if (clip.text().vocab_size() != spec.tokenizer->vocab_size())
    return BadInput("clip.text.vocab_size must be the tokenizer's, ", spec.tokenizer->vocab_size(), ". Leave it out.");
  Task task = {.config = config,
               .network = BuildClip(clip, config.data().image_size()),
               .objective = std::make_shared<ContrastiveObjective>()};
  *task.config.mutable_clip() = clip;
  RETURN_IF_ERROR(AddFeed(spec, task));
  return task;
}

}  // namespace dalle2
