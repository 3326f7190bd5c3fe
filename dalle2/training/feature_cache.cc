#include "dalle2/training/feature_cache.h"

#include "crc32c/crc32c.h"
#include "dalle2/base/hash.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/io/formats/safetensors.h"

namespace dalle2 {
namespace {

// A hash, as numbers that a float holds exactly.
constexpr int64_t kKeyParts = 4;

uint64_t KeyAt(const at::Tensor& keys, int64_t row) {
  uint64_t key = 0;
  for (int part = 0; part < kKeyParts; ++part)
    key = key << 16 | static_cast<uint16_t>(keys.data_ptr<float>()[row * kKeyParts + part]);
  return key;
}

at::Tensor KeysOf(const at::Tensor& pictures) {
  const at::Tensor bytes = (pictures * 255).round().to(at::kByte).cpu().contiguous();
  at::Tensor keys = at::empty({bytes.size(0), kKeyParts});
  for (int64_t row = 0; row < bytes.size(0); ++row) {
    const uint64_t hash =
        Hash(0, std::string_view(static_cast<const char*>(bytes[row].data_ptr()), bytes[row].nbytes()));
    for (int part = 0; part < kKeyParts; ++part)
      keys.data_ptr<float>()[row * kKeyParts + part] = static_cast<uint16_t>(hash >> 16 * part);
  }
  return keys;
}

at::Tensor Checksum(const TensorMap& rows) {
  uint32_t sum = 0;
  for (const auto& [name, values] : rows)
    sum = crc32c::Extend(sum, static_cast<const uint8_t*>(values.data_ptr()), values.nbytes());
  return at::full({1}, static_cast<float>(sum >> 8));
}

TensorMap Read(const Path& path) {
  const absl::StatusOr<SafetensorsFile> file = OpenSafetensors(path);
  if (!file.ok()) return {};
  TensorMap rows;
  for (const auto& [name, entry] : file->entries) {
    const at::Tensor values = at::empty({entry.bytes / 4});
    if (entry.shape.empty() || entry.shape[0] < 1 || values.numel() % entry.shape[0] != 0 ||
        !file->file.ReadAt(entry.offset, values.numel() * 4, values.data_ptr()).ok())
      return {};
    rows[name] = values.view({entry.shape[0], values.numel() / entry.shape[0]});
  }
  const auto sum = rows.extract("checksum");
  return sum && rows.contains("key") && at::equal(sum.mapped().flatten(), Checksum(rows)) ? rows : TensorMap();
}

}  // namespace

FeatureCache::FeatureCache(Path file) : file_(std::move(file)) { Keep(Read(file_)); }

TensorMap FeatureCache::Features(const at::Tensor& pictures, const Describe& describe) {
  const at::Tensor keys = KeysOf(pictures);
  std::vector<int64_t> places;
  for (int64_t row = 0; row < keys.size(0) && places_.contains(KeyAt(keys, row)); ++row)
    places.push_back(places_.at(KeyAt(keys, row)));
  TensorMap features;
  if (std::ssize(places) == keys.size(0)) {
    for (const auto& [name, values] : rows_) features[name] = values.index_select(0, at::tensor(places));
    return features;
  }
  missed_ = true;
  features = describe(pictures);
  features["key"] = keys;
  return features;
}

void FeatureCache::Keep(TensorMap rows) {
  rows_ = std::move(rows);
  missed_ = false;
  places_.clear();
  for (int64_t row = 0; !rows_.empty() && row < rows_.at("key").size(0); ++row)
    places_[KeyAt(rows_.at("key"), row)] = row;
}

void FeatureCache::Write() const {
  TensorMap all = rows_;
  all["checksum"] = Checksum(rows_);
  absl::Status status = MakeFolders(file_.parent_path());
  if (status.ok()) status = WriteSafetensors(file_, all);
  LOG_IF(WARNING, !status.ok()) << "the real images' features are not cached: " << status.message()
                                << " Set evaluate.cache_dir.";
}

}  // namespace dalle2
