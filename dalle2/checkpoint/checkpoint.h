// One checkpoint: a folder of safetensors files, and a manifest that says which piece of which tensor is where.
// See docs/checkpoints.md. Anything damaged gives absl::DataLossError.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/file.h"
#include "dalle2/io/formats/safetensors.h"

namespace dalle2 {

inline constexpr int kCheckpointFormat = 1;

// Writes and syncs one file of float32 pieces, from any device, with at most one of each tensor. Returns a manifest
// that lists only them. It refuses values that are not finite.
absl::StatusOr<Manifest> WriteTensors(const Path& folder, const std::string& file_name, const Pieces& pieces);

// A file for others to read, which belongs to no checkpoint. It is replaced atomically.
absl::Status WriteSafetensors(const Path& path, const TensorMap& tensors,
                              const std::map<std::string, std::string>& metadata = {});

// What may be a credential is left out of its URLs.
absl::Status WriteManifest(const Path& folder, const Manifest& manifest);
absl::StatusOr<Manifest> ReadManifest(const Path& folder);

class CheckpointReader {
 public:
  static absl::StatusOr<CheckpointReader> Open(const Path& folder);

  const Manifest& manifest() const { return manifest_; }

  // Fills each tensor, on any device, with the one of its name, and verifies the checksums.
  absl::Status ReadInto(const TensorMap& tensors) { return ReadPieces(AsPieces(tensors)); }
  // The same for parts of tensors, however the stored ones were cut.
  absl::Status ReadPieces(const Pieces& wanted);
  // Reads all, a tensor at a time.
  absl::Status Verify();

  // The same for a network's weights, by their plain names: their moving average if that is wanted and there is one.
  // Returns whether it was read.
  absl::StatusOr<bool> ReadWeights(const TensorMap& weights, bool averaged) {
    return ReadWeightPieces(AsPieces(weights), averaged);
  }
  absl::StatusOr<bool> ReadWeightPieces(Pieces weights, bool averaged);

 private:
  CheckpointReader(Path folder, Manifest manifest) : folder_(std::move(folder)), manifest_(std::move(manifest)) {}
  absl::Status ReadPiece(const StoredTensor::Piece& piece, float* out);

  absl::Status Fill(const StoredTensor& stored, int64_t begin, const at::Tensor& host);

  Path folder_;
  Manifest manifest_;
  std::map<std::string, SafetensorsFile> files_;
};

}  // namespace dalle2
