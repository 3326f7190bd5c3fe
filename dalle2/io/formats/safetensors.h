// Safetensors files, one entry at a time, so that a file need not fit in memory.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct SafetensorsEntry {
  std::string key;
  std::string dtype;  // "F32", "I64", ...
  std::vector<int64_t> shape;
  int64_t bytes = 0;
  int64_t offset = 0;  // In the file. The writer ignores it.
};

// Creates the file and writes its header. The caller then writes each entry's bytes, in order.
absl::StatusOr<File> CreateSafetensors(const Path& path, const std::vector<SafetensorsEntry>& entries,
                                       const std::map<std::string, std::string>& metadata = {});

struct SafetensorsFile {
  File file;
  std::map<std::string, SafetensorsEntry, std::less<>> entries;  // Each lies within the file.
  std::map<std::string, std::string, std::less<>> metadata;
};

// A damaged file gives absl::DataLossError.
absl::StatusOr<SafetensorsFile> OpenSafetensors(const Path& path);

}  // namespace dalle2
