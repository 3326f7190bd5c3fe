#include "dalle2/checkpoint/checkpoint.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "crc32c/crc32c.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/url.h"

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

absl::StatusOr<File> CreateFor(const Path& path, const TensorMap& tensors) {
  std::vector<SafetensorsEntry> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, "F32", tensor.sizes().vec(), 4 * tensor.numel()});
  return CreateSafetensors(path, entries);
}

std::string_view BytesOf(const at::Tensor& host) {
  return {reinterpret_cast<const char*>(host.data_ptr<float>()), host.nbytes()};
}

}  // namespace

absl::StatusOr<Manifest> WriteTensors(const Path& folder, const std::string& file_name, const TensorMap& tensors) {
  ASSIGN_OR_RETURN(File file, CreateFor(folder / file_name, tensors));
  Manifest manifest;
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor host = tensor.cpu().contiguous();
    if (!host.isfinite().all().item<bool>()) return Failure(name, " is no longer finite. Lower optimizer.lr.");
    const std::string_view bytes = BytesOf(host);
    RETURN_IF_ERROR(file.Write(bytes));
    StoredTensor& stored = *manifest.add_tensors();
    stored.set_name(name);
    stored.mutable_shape()->Assign(host.sizes().begin(), host.sizes().end());
    StoredTensor::Piece& piece = *stored.add_pieces();
    piece.set_file(file_name);
    piece.set_key(name);
    piece.set_begin(0);
    piece.set_end(host.numel());
    piece.set_crc32c(crc32c::Crc32c(bytes.data(), bytes.size()));
  }
  RETURN_IF_ERROR(file.Sync());
  return manifest;
}

absl::Status WriteSafetensors(const Path& path, const TensorMap& tensors) {
  const Path partial = path.string() + ".partial";
  ASSIGN_OR_RETURN(File file, CreateFor(partial, tensors));
  for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(file.Write(BytesOf(tensor.cpu().contiguous())));
  RETURN_IF_ERROR(file.Sync());
  return RenameDurably(partial, path);
}

absl::Status WriteManifest(const Path& folder, const Manifest& manifest) {
  Manifest plain = manifest;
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

absl::Status CheckpointReader::ReadInto(const TensorMap& tensors) {
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& stored : manifest_.tensors()) by_name[stored.name()] = &stored;
  for (const auto& [name, tensor] : tensors) {
    const auto found = by_name.find(name);
    if (found == by_name.end() || !std::ranges::equal(found->second->shape(), tensor.sizes())) {
      return BadInput(folder_.string(), " has no ", name, " of shape [", absl::StrJoin(tensor.sizes(), ", "),
                      "], so it is of another model.");
    }
    const at::Tensor host = tensor.is_cpu() && tensor.is_contiguous() ? tensor : at::empty(tensor.sizes());
    std::vector<StoredTensor::Piece> pieces(found->second->pieces().begin(), found->second->pieces().end());
    std::ranges::sort(pieces, {}, &StoredTensor::Piece::begin);
    int64_t filled = 0;
    for (const StoredTensor::Piece& piece : pieces) {
      if (piece.begin() != filled || piece.end() < filled || piece.end() > host.numel()) break;
      RETURN_IF_ERROR(ReadPiece(piece, host.data_ptr<float>() + filled));
      filled = piece.end();
    }
    if (filled != host.numel()) return Damaged(folder_ / kManifestName, "has pieces that do not make up ", name, ".");
    if (!host.is_same(tensor)) tensor.copy_(host);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> CheckpointReader::ReadWeights(const TensorMap& weights, bool averaged) {
  averaged = averaged && manifest_.config().ema().enabled();
  TensorMap stored;
  for (const auto& [name, tensor] : weights) stored[(averaged ? "ema/" : "weights/") + name] = tensor;
  RETURN_IF_ERROR(ReadInto(stored));
  return averaged;
}

}  // namespace dalle2
