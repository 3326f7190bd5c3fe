// A file that torch.save wrote, as a zip archive or as it did before PyTorch 1.6, read as data. The whole file is held
// in memory.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/io/file.h"
#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

class TorchFile {
 public:
  static absl::StatusOr<TorchFile> Open(const Path& path);
  // The bytes of one of the older kind.
  static absl::StatusOr<TorchFile> OpenUnzipped(std::string_view bytes);

  const Pickled& root() const { return pickle_.root(); }

  // The tensor that `value` describes, in its own type. It is a view of this file's memory.
  absl::StatusOr<at::Tensor> Tensor(const Pickled& value) const;

 private:
  TorchFile(Pickle pickle, std::string folder, std::map<std::string, std::string> files)
      : pickle_(std::move(pickle)), folder_(std::move(folder)), files_(std::move(files)) {}

  Pickle pickle_;
  std::string folder_;  // Inside the archive.
  std::map<std::string, std::string> files_;
};

}  // namespace dalle2
