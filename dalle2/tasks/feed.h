// What the tasks share: from the data section and the encoders to what a model is trained on.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/collection.h"
#include "dalle2/tasks/encoders.h"
#include "dalle2/training/task.h"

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

absl::StatusOr<OpenedData> OpenData(const Config& config, const EncoderConfig& encoder, SampleSpec spec,
                                    const Path& run_folder);

// Checks the data section, and sets prepare_data, open_data and blank_batch.
absl::Status AddFeed(const SampleSpec& spec, Task& task);

}  // namespace dalle2
