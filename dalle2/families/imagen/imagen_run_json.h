// All of imagen-pytorch's JSON config but the model: the trainer, the data set, and when to save, validate and sample.
#pragma once

#include <string>

#include "dalle2/compat/json_section.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// The samples of a step on each rank, if the config has no `dataset` section.
inline constexpr int kBatchWithoutDataset = 16;

// Which U-Net of the cascade is being translated. NullUnets count too.
struct CascadePlace {
  size_t index;
  size_t count;
};

// For a key that takes one value for all U-Nets, or a list with exactly one for each.
void MapForStage(JsonSection& section, const std::string& key, const CascadePlace& place, const std::string& field);

// What the section's only_train_unet_number says of this U-Net.
bool IsChosenToTrain(JsonSection& section, const CascadePlace& place);

// `config` must have its model already. Returns whether the stage is trained.
bool TranslateImagenRun(JsonSection& root, const CascadePlace& place, Config& config);

}  // namespace dalle2
