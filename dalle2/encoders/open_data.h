// Opens a config's data together with the frozen encoders that read it, and checks that stored embeddings are theirs.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/collection.h"
#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/encoders/encoders.h"

namespace dalle2 {

// Whether the data of this data.url is written into the run's folder when the run starts.
bool IsBuiltInData(std::string_view url);

// Writes it there, if the config asks for it.
absl::Status PrepareData(const Config& config, const Path& run_folder);

struct OpenedData {
  Collection collection;
  Encoders encoders;
  std::vector<FrozenModel> frozen;  // Those, and the makers of what is stored.
};

// All ranks call it. Only rank 0 asks servers about the files. A T5 whose encodings are stored is not among the
// encoders. Nor is a VAE whose latents are, unless the run generates images.
absl::StatusOr<OpenedData> OpenData(const Family& family, const EncoderConfig& encoder, const SampleSpec& spec,
                                    const Path& run_folder, Communicator& group);

}  // namespace dalle2
