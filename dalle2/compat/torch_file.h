// A file that torch.save wrote, as a zip archive or as it did before PyTorch 1.6, or a safetensors file, read as data.
// Only its pickle or its header is held in memory. A tensor is read when it is asked for, by one thread at a time.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/compat/made_values.h"
#include "dalle2/io/file.h"
#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

class TorchFile {
 public:
  // For a model's checkpoint. Its root is without the wrappers that wrappers.h describes.
  static absl::StatusOr<TorchFile> Open(const Path& path);
  static absl::StatusOr<TorchFile> OpenAsSaved(const Path& path);
  // The bytes of one of the older kind. They must outlive the result.
  static absl::StatusOr<TorchFile> OpenUnzipped(std::string_view bytes);

  const Pickled& root() const { return *root_; }
  // A line for each part of the file that went with the wrappers.
  const std::vector<std::string>& notes() const { return notes_; }

  static bool IsTensor(const Pickled& value);
  // That of a tensor, without reading it.
  static std::vector<int64_t> Shape(const Pickled& value);
  // The tensor that `value` describes, in its own type. Tensors that share a storage in the file may share it here.
  absl::StatusOr<at::Tensor> Tensor(const Pickled& value) const;

 private:
  using ReadRange = std::function<absl::StatusOr<std::string>(int64_t offset, int64_t size)>;
  using ReadStorage = std::function<absl::StatusOr<std::string>(const std::string& key)>;

  TorchFile() = default;
  TorchFile(Pickle pickle, ReadStorage read_storage);
  static absl::StatusOr<TorchFile> OpenLegacy(int64_t size, const ReadRange& read);
  static absl::StatusOr<TorchFile> OpenZip(const Path& path);
  static absl::StatusOr<TorchFile> OpenSafetensors(const Path& path);

  // The root, and all within it, belongs to these two.
  std::optional<Pickle> pickle_;
  MadeValues made_;
  const Pickled* root_ = nullptr;
  std::vector<std::string> notes_;
  ReadStorage read_storage_;
  // The storages of which a tensor was only a part, by key. They are kept, since other tensors will need them.
  mutable std::map<std::string, std::shared_ptr<std::string>> flat_buffers_;
};

}  // namespace dalle2
