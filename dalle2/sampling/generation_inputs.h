// What `sample` is asked for, and the tensors that this gives the stages.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {

struct GenerationRequest {
  std::vector<std::string> prompts;
  std::vector<std::string> negative_prompts;  // One for all prompts, or one for each.
  // Image files. Unless CLIP is to embed them, they may also be .npy files of [rows, channels, height, width] in [0,
  // 1].
  Path variations_of;  // With `strengths`, the image to start from.
  Path upsample;
  Path prime;
  Path inpaint;
  Path mask;  // Light where the image is to be drawn anew.
  // .npy files, with a row for each condition.
  Path image_embeds;
  Path text_embeds;
  Path text_encodings;
  Path init_noise;  // Of the first stage. It has a row for each image.

  // If there are any, the first image stage or each of them starts from `variations_of`, `inpaint` or `upsample`.
  std::vector<double> strengths;
  std::optional<ImageSize> size;  // Of the final images.
  // With no prior, a decoder gets CLIP's embedding of the prompt in place of an image's.
  bool text_embed_replaces_prior = false;

  int64_t count = 1;  // Images for each condition.
  int64_t batch_size = 16;
  int inpaint_repeats = 5;
  uint64_t seed = 0;
  bool averaged = true;  // Use the EMA weights, where a checkpoint has them.
  EncoderConfig encoder;
};

struct GenerationInputs {
  // Drops the stages that the request makes needless, and refuses what no stage takes and what is missing.
  static absl::StatusOr<GenerationInputs> Read(const GenerationRequest& request, Cascade& cascade);

  TensorMap rows;  // One for each condition, or one for all.
  at::Tensor init_noise;
  int64_t pictures = 0;
  Encoders text_encoders;  // If `rows` has something for them.
  std::map<const Cascade::Stage*, std::shared_ptr<const FrozenVae>> vaes;
  std::map<const Cascade::Stage*, SampleOptions> options;  // Of each image stage.
  // Makes the negative prompt's image embedding, even if the prompt's own comes from an image or a file.
  std::optional<Cascade::Stage> negative_prior;
  std::shared_ptr<const FrozenClip> ranker;  // Picks among a stage's candidates. It reads `ranker_tokens`.
};

// Whether a model that wants `spec` reads a prompt itself, and not only through an image embedding.
bool ReadsText(const SampleSpec& spec);

// A row of tokens for each prompt. It warns of those that are cut.
at::Tensor TokenizePrompts(const std::vector<std::string>& prompts, const Tokenizer& tokenizer, int64_t length,
                           std::string_view called = "prompt");

}  // namespace dalle2
