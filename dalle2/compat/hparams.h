// The `hparams` dict in the checkpoints of DALLE-pytorch's train_vae.py and train_dalle.py.
#pragma once

#include <string>
#include <string_view>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

// A value as an override on the command line spells it.
std::string AsOverride(const Pickled& value, int depth = 0);

// The training settings that both scripts have by default, and `own`, which is Protobuf text.
Config ScriptDefaults(std::string_view own);

}  // namespace dalle2
