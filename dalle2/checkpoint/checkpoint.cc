#include "dalle2/checkpoint/checkpoint.h"

#include <cmath>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crc32c/crc32c.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {
namespace {

constexpr std::string_view kManifestName = "manifest.textproto";
constexpr std::string_view kFirstWords = "# dalle2 checkpoint, format ";
constexpr size_t kMostOpenFiles = 64;

template <typename... Parts>
absl::Status Damaged(const Path& path, const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(path.string(), " ", parts...));
}

// The manifest's first line, which vouches for the rest.
std::string Heading(std::string_view body) {
  return absl::StrFormat("%s%d, crc32c %08x", kFirstWords, kCheckpointFormat, crc32c::Crc32c(body.data(), body.size()));
}

absl::StatusOr<File> CreateFor(const Path& path, const TensorMap& tensors,
                               const std::map<std::string, std::string>& metadata) {
  std::vector<SafetensorsEntry> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, "F32", tensor.sizes().vec(), 4 * tensor.numel()});
  return CreateSafetensors(path, entries, metadata);
}

std::string_view BytesOf(const at::Tensor& host) {
  return {reinterpret_cast<const char*>(host.data_ptr<float>()), host.nbytes()};
}

}  // namespace

absl::StatusOr<Manifest> WriteTensors(const Path& folder, const std::string& file_name, const Pieces& pieces) {
  std::vector<SafetensorsEntry> entries;
  for (const auto& [name, shape, begin, tensor] : pieces) {
    entries.push_back({name, "F32",
                       tensor.numel() == c10::multiply_integers(shape) ? shape : std::vector{tensor.numel()},
                       4 * tensor.numel()});
  }
  ASSIGN_OR_RETURN(File file, CreateSafetensors(folder / file_name, entries));
  Manifest manifest;
  for (const auto& [name, shape, begin, tensor] : pieces) {
    const at::Tensor host = tensor.cpu().contiguous();
    if (!std::all_of(host.data_ptr<float>(), host.data_ptr<float>() + host.numel(),
                     [](float value) { return std::isfinite(value); }))
      return Failure(name, " is no longer finite. Lower optimizer.lr.");
    const std::string_view bytes = BytesOf(host);
    RETURN_IF_ERROR(file.Write(bytes));
    StoredTensor& stored = *manifest.add_tensors();
    stored.set_name(name);
    stored.mutable_shape()->Assign(shape.begin(), shape.end());
    StoredTensor::Piece& piece = *stored.add_pieces();
    piece.set_file(file_name);
    piece.set_key(name);
    piece.set_begin(begin);
    piece.set_end(begin + host.numel());
    piece.set_crc32c(crc32c::Crc32c(bytes.data(), bytes.size()));
  }
  RETURN_IF_ERROR(file.Sync());
  return manifest;
}

absl::Status WriteSafetensors(const Path& path, const TensorMap& tensors,
                              const std::map<std::string, std::string>& metadata) {
  const Path partial = path.string() + ".partial";
  ASSIGN_OR_RETURN(File file, CreateFor(partial, tensors, metadata));
  for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(file.Write(BytesOf(tensor.cpu().contiguous())));
  RETURN_IF_ERROR(file.Sync());
  return RenameDurably(partial, path);
}

absl::Status WriteManifest(const Path& folder, const Manifest& manifest) {
  Manifest plain = manifest;
  plain.mutable_config()->mutable_data()->set_order_version(manifest.config().data().order_version());
  RewriteUrls(plain, WithoutCredentials);
  const std::string body = PrintText(plain);
  return WriteFileAtomically(folder / kManifestName, absl::StrCat(Heading(body), "\n", body));
}

absl::StatusOr<Manifest> ReadManifest(const Path& folder) {
  const Path path = folder / kManifestName;
  if (!Exists(path)) return Damaged(path, "is missing.");
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(text, absl::MaxSplits('\n', 1));
  std::string_view version = parts.first;
  int format = 0;
  if (absl::ConsumePrefix(&version, kFirstWords) && absl::SimpleAtoi(version.substr(0, version.find(',')), &format) &&
      format > kCheckpointFormat) {
    return BadInput(path.string(), " has format ", format, ", and this build reads up to ", kCheckpointFormat,
                    ". Use a newer dalle2.");
  }
  if (parts.first != Heading(parts.second)) return Damaged(path, "does not match its checksum.");
  Manifest manifest;
  if (const absl::Status parsed = ParseText(parts.second, path.string(), manifest); !parsed.ok()) {
    return BadInput(parsed.message(), " A newer dalle2 wrote this checkpoint: use that one.");
  }
  // Builds that did not write this key had only the first version.
  if (!manifest.config().data().has_order_version()) manifest.mutable_config()->mutable_data()->set_order_version(1);
  return manifest;
}

absl::StatusOr<CheckpointReader> CheckpointReader::Open(const Path& folder) {
  ASSIGN_OR_RETURN(Manifest manifest, ReadManifest(folder));
  return CheckpointReader(folder, std::move(manifest));
}

absl::Status CheckpointReader::ReadPiece(const StoredTensor::Piece& piece, float* out) {
  const Path path = folder_ / Path(piece.file()).filename();
  if (!files_.contains(piece.file())) {
    if (!Exists(path)) return Damaged(path, "is missing.");
    if (files_.size() >= kMostOpenFiles) files_.clear();
    ASSIGN_OR_RETURN(SafetensorsFile file, OpenSafetensors(path));
    files_.emplace(piece.file(), std::move(file));
  }
  const SafetensorsFile& file = files_.at(piece.file());
  const auto entry = file.entries.find(piece.key());
  const int64_t bytes = 4 * (piece.end() - piece.begin());
  if (entry == file.entries.end() || entry->second.bytes != bytes) return Damaged(path, "lacks ", piece.key(), ".");
  RETURN_IF_ERROR(file.file.ReadAt(entry->second.offset, bytes, out));
  if (crc32c::Crc32c(reinterpret_cast<const char*>(out), bytes) != piece.crc32c()) {
    return Damaged(path, "does not match its checksum, in ", piece.key(), ".");
  }
  return absl::OkStatus();
}

// `host` takes the elements from `begin` on.
absl::Status CheckpointReader::Fill(const StoredTensor& stored, int64_t begin, const at::Tensor& host) {
  const int64_t end = begin + host.numel();
  std::vector<StoredTensor::Piece> pieces(stored.pieces().begin(), stored.pieces().end());
  std::ranges::sort(pieces, {}, &StoredTensor::Piece::begin);
  const int64_t size = c10::multiply_integers(stored.shape());
  int64_t covered = 0;
  for (const StoredTensor::Piece& piece : pieces) {
    if (piece.begin() != covered || piece.end() < covered || piece.end() > size) break;
    covered = piece.end();
    const int64_t first = std::max(piece.begin(), begin);
    const int64_t count = std::min(piece.end(), end) - first;
    float* out = host.data_ptr<float>() + (first - begin);
    if (count == piece.end() - piece.begin()) {
      RETURN_IF_ERROR(ReadPiece(piece, out));
    } else if (count > 0) {
      // Its checksum is of all of it.
      std::vector<float> whole(piece.end() - piece.begin());
      RETURN_IF_ERROR(ReadPiece(piece, whole.data()));
      std::copy_n(whole.begin() + (first - piece.begin()), count, out);
    }
  }
  return covered == size ? absl::OkStatus()
                         : Damaged(folder_ / kManifestName, "has pieces that do not make up ", stored.name(), ".");
}

absl::Status CheckpointReader::ReadPieces(const Pieces& wanted) {
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& stored : manifest_.tensors()) by_name[stored.name()] = &stored;
  for (const auto& [name, shape, begin, tensor] : wanted) {
    const auto found = by_name.find(name);
    if (found == by_name.end() || !std::ranges::equal(found->second->shape(), shape)) {
      return BadInput(folder_.string(), " has no ", name, " of shape [", absl::StrJoin(shape, ", "),
                      "], so it is of another model.");
    }
    const at::Tensor host = tensor.is_cpu() && tensor.is_contiguous() ? tensor : at::empty(tensor.sizes());
    RETURN_IF_ERROR(Fill(*found->second, begin, host));
    if (!host.is_same(tensor)) tensor.copy_(host);
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::Verify() {
  for (const StoredTensor& stored : manifest_.tensors())
    RETURN_IF_ERROR(Fill(stored, 0, at::empty({c10::multiply_integers(stored.shape())})));
  return absl::OkStatus();
}

absl::StatusOr<bool> CheckpointReader::ReadWeightPieces(Pieces weights, bool averaged) {
  averaged = averaged && manifest_.config().ema().enabled();
  std::set<std::string_view> stored_names;
  for (const StoredTensor& stored : manifest_.tensors()) stored_names.insert(stored.name());
  for (Piece& piece : weights) {
    // A frozen parameter is its own average.
    const bool is_frozen = !manifest_.config().train().freeze().empty() && !stored_names.contains("ema/" + piece.name);
    piece.name.insert(0, averaged && !is_frozen ? "ema/" : "weights/");
  }
  RETURN_IF_ERROR(ReadPieces(weights));
  return averaged;
}

}  // namespace dalle2
