#include "dalle2/tasks/dalle_task.h"

#include "dalle2/base/status.h"
#include "dalle2/model/dalle/dalle.h"
#include "dalle2/model/dalle/positions.h"
#include "dalle2/model/dalle/transformer.h"
#include "dalle2/tasks/feed.h"
#include "dalle2/text/clip_tokenizer.h"

namespace dalle2 {

SampleSpec SpecOf(const DalleConfig& config, const DataConfig& data) {
  const bool stored = std::ranges::any_of(
      SourcesOf(data), [](const DataConfig::Source& source) { return !source.image_embeddings_url().empty(); });
  return {.image_embed_dim = stored ? config.image_fmap_size() * config.image_fmap_size() : 0,
          .context_length = config.text_seq_len(),
          .tokenizer = &ClipTokenizer::Bare(),
          .always_tokens = true};
}

absl::StatusOr<Task> MakeDalleTask(const Config& config, at::Device /*device*/) {
  ASSIGN_OR_RETURN(const DalleConfig resolved, ResolveDalle(config.dalle()));
  const SampleSpec spec = SpecOf(resolved, config.data());
  if (!config.data().has_image_size())
    return BadInput("data.image_size is not set. Give the pictures' side in pixels.");
  if (spec.image_embed_dim > 0 && (config.data().has_random_crop() || config.data().flip()))
    return BadInput(
        "stored tokens cannot be cropped or flipped. Clear data.random_crop and data.flip, or "
        "data.image_embeddings_url.");
  const auto dalle = std::make_shared<Dalle>(resolved);
  Task task = {.config = config, .network = BuildDalle(resolved), .objective = dalle};
  *task.config.mutable_dalle() = resolved;
  RETURN_IF_ERROR(AddFeed(spec, task));
  task.blank_batch = [resolved](int64_t samples) {
    return TensorMap{
        {"tokens", at::zeros({samples, resolved.text_seq_len()}, at::kLong)},
        {"image_tokens",
         at::zeros({samples, int64_t{resolved.image_fmap_size()} * resolved.image_fmap_size()}, at::kLong)}};
  };
  task.draw = [dalle](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return dalle->Generate(batch, rng, infer);
  };
  return task;
}

TensorMap DalleBuffers(const DalleConfig& resolved) {
  if (!resolved.rotary_emb()) return {};
  return {{"transformer.pos_emb", RotaryAngles(resolved).repeat_interleave(2, 1).unsqueeze(0)}};
}

}  // namespace dalle2
