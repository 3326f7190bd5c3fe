#include "dalle2/io/formats/model_files.h"

#include <set>

#include "absl/strings/str_format.h"

namespace dalle2 {

std::vector<std::string> ChooseWeightFiles(const std::set<std::string>& names) {
  for (const auto& [stem, extension] : {std::pair<std::string, std::string>{"model", ".safetensors"},
                                        {"pytorch_model", ".bin"},
                                        {"model.fp16", ".safetensors"}}) {
    if (names.contains(stem + extension)) return {stem + extension};
    std::vector<std::string> shards;
    std::ranges::copy_if(names, std::back_inserter(shards), [&](const std::string& name) {
      return name.starts_with(stem + "-") && name.ends_with(extension);
    });
    if (!shards.empty() && shards[0].ends_with(absl::StrFormat("-of-%05d%s", shards.size(), extension))) return shards;
  }
  return {};
}

}  // namespace dalle2
