// Stand-ins for a config's frozen CLIP, T5, VAE and DINOv2, which take the memory of the real ones on the meta GPU.
// Nothing is downloaded for them, and no weights are read.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dalle2/config/config.pb.h"
#include "dalle2/training/task.h"

namespace dalle2 {

struct BlankEncoders {
  // `recipe` has the stages that the config may name as its encoders.
  static BlankEncoders Of(const Config& config, const Recipe& recipe);

  // The result runs each encoder on blank inputs of its batch's size, and returns that batch as it is.
  std::function<Encoder()> make;
  std::vector<std::string> counted;  // Their keys.
  std::vector<std::string> unknown;  // The keys of those whose size cannot be found here.
  std::vector<absl::Status> faults;  // Why those are unknown, and why any other would not fit the model.
};

}  // namespace dalle2
