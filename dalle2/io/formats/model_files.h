// The files of a model that `transformers` saved.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "dalle2/io/file.h"

namespace dalle2 {

// Of the names of a model's files, those of its weights: one file, or all of its shards. None if any is missing.
std::vector<std::string> ChooseWeightFiles(const std::set<std::string>& names);

}  // namespace dalle2
