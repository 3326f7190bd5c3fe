#include "dalle2/io/formats/safetensors.h"

#include "dalle2/base/status.h"
#include "dalle2/io/formats/json.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

absl::StatusOr<File> CreateSafetensors(const Path& path, const std::vector<SafetensorsEntry>& entries,
                                       const std::map<std::string, std::string>& metadata) {
  nlohmann::json header = nlohmann::json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  int64_t offset = 0;
  for (const SafetensorsEntry& entry : entries) {
    header[entry.key] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {offset, offset + entry.bytes}}};
    offset += entry.bytes;
  }
  std::string text = header.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
  text.append((8 - text.size() % 8) % 8, ' ');
  const uint64_t length = text.size();
  ASSIGN_OR_RETURN(File file, File::Create(path));
  RETURN_IF_ERROR(file.Write(std::string(reinterpret_cast<const char*>(&length), sizeof length) + text));
  return file;
}

absl::StatusOr<SafetensorsFile> OpenSafetensors(const Path& path) {
  const auto damaged = [&](std::string_view how) { return absl::DataLossError(absl::StrCat(path.string(), " ", how)); };
  ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  int64_t length = 0;
  if (size >= 8) RETURN_IF_ERROR(file.ReadAt(0, 8, &length));
  constexpr int64_t kLongestHeader = 100'000'000;  // The format's own limit.
  if (length <= 0 || length > std::min(size - 8, kLongestHeader)) return damaged("has no whole safetensors header.");
  std::string text(length, '\0');
  RETURN_IF_ERROR(file.ReadAt(8, length, text.data()));

  if (NestsTooDeeply(text)) return damaged("has a damaged safetensors header.");
  SafetensorsFile result{.file = std::move(file)};
  try {
    const nlohmann::json header = nlohmann::json::parse(text);
    for (const auto& [key, value] : header.items()) {
      if (key == "__metadata__") {
        for (const auto& [name, note] : value.items()) result.metadata[name] = note;
        continue;
      }
      const int64_t begin = GetInt64(value.at("data_offsets").at(0));
      const int64_t end = GetInt64(value.at("data_offsets").at(1));
      if (begin < 0 || end < begin || end > size - 8 - length) return damaged("is cut short.");
      result.entries[key] = {key, value.at("dtype"), GetInt64List(value.at("shape")), end - begin, 8 + length + begin};
    }
  } catch (const nlohmann::json::exception&) {
    return damaged("has a damaged safetensors header.");
  }
  return result;
}

}  // namespace dalle2
