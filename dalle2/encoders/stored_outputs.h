// What lets training on stored latents and T5 encodings do without the models that made them.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// Beside T5's encodings: its encoding of the empty caption, float32 [1, width].
inline constexpr std::string_view kEmptyCaptionFile = "empty_caption.npy";

// Whether each source of the data names a folder of them.
bool StoresLatents(const DataConfig& data);
bool StoresText(const DataConfig& data);

// Whether the run makes images, for grids or for metrics. With stored latents, only those need the VAE.
bool GeneratesWhileTraining(const Config& config);

// For FrozenModel::stamp. 0 if `name` is no folder.
uint64_t StampOfModel(const std::string& name);

// Whether `name` means the model that `embed` ran, as far as that can be told without reading it: it has the same name
// on the hub, or is the same folder, whose files have not changed or are gone.
bool IsRecordedModel(const std::string& name, const FrozenModel& recorded);

// It is undefined if the first source's folder has no such file.
absl::StatusOr<at::Tensor> ReadEmptyCaption(const DataContext& context, int64_t width);

}  // namespace dalle2
