// What `sample` is asked for, and the tensors that this gives the stages.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {

struct GenerationRequest {
  std::vector<std::string> prompts;
  // Image files. The last four may also be .npy files of [rows, channels, size, size] in [0, 1].
  Path variations_of;
  Path upsample;
  Path prime;
  Path inpaint;
  Path mask;  // Light where the image is to be drawn anew.
  // .npy files, with a row for each condition.
  Path image_embeds;
  Path text_embeds;
  Path text_encodings;
  Path init_noise;  // Of the first stage. It has a row for each image.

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
  std::shared_ptr<const FrozenClip> ranker;  // Picks among a stage's candidates. It reads `ranker_tokens`.
};

}  // namespace dalle2
