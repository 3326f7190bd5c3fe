// DALL-E 2's decoder, for training and for sampling.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/distributed/job.h"
#include "dalle2/training/task.h"

namespace dalle2 {

absl::StatusOr<Task> MakeDecoderTask(const Config& config, at::Device device);

// What moving weights in or out must know of a decoder.
struct DecoderLayout {
  Config config;  // With the U-Net's defaults written out.
  std::map<std::string, std::vector<int64_t>> shapes;
  std::vector<double> alpha_bar;
};

absl::StatusOr<DecoderLayout> LayOutDecoder(const Config& config);

struct DrawRequest {
  // .npy files, with a row for each condition. Those that the decoder does not take must be empty.
  Path image_embeds;
  Path text_encodings;
  Path init_noise;    // Optional: a row for each picture.
  int64_t count = 1;  // Pictures for each condition.
  int64_t batch_size = 1;
  uint64_t seed = 0;
  bool averaged = true;  // Use the EMA weights, if the checkpoint has them.
};

// Takes the number of the first picture of a batch, and the pictures: on the host, in [0, 1].
using PictureSink = std::function<absl::Status(int64_t first, const at::Tensor& pictures)>;

// `config` is the checkpoint's, with the sampler that the user chose. Picture i depends on the seed and on i only.
absl::Status DrawWithDecoder(const Config& config, CheckpointReader& checkpoint, const DrawRequest& request,
                             const Job& job, const PictureSink& sink);

}  // namespace dalle2
