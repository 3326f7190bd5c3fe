// The `hparams` dict in the checkpoints of DALLE-pytorch's train_vae.py and train_dalle.py.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

using PythonDict = c10::impl::GenericDict;

PythonDict DictOf(const std::vector<std::pair<std::string, c10::IValue>>& entries);

// The message's fields, less those that Python's class lacks.
PythonDict Hparams(const google::protobuf::Message& message, const std::set<std::string_view>& only_ours);

// A value as an override on the command line spells it.
std::string AsOverride(const Pickled& value, int depth = 0);

// The training settings that both scripts have by default, and `own`, which is Protobuf text.
Config ScriptDefaults(std::string_view own);

}  // namespace dalle2
