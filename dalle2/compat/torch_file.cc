#include "dalle2/compat/torch_file.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/pickled_safetensors.h"
#include "dalle2/compat/wrappers.h"
#include "dalle2/io/formats/file_kind.h"
#include "dalle2/io/formats/zip.h"

namespace dalle2 {
namespace {

std::vector<int64_t> Integers(const Pickled& list) {
  std::vector<int64_t> values;
  std::ranges::transform(list.items, std::back_inserter(values), &Pickled::integer);
  return values;
}

std::optional<at::ScalarType> TypeOf(const Pickled& storage) {
  const std::map<std::string_view, at::ScalarType> types = {
      {"Float", at::kFloat}, {"Double", at::kDouble}, {"Half", at::kHalf}, {"BFloat16", at::kBFloat16},
      {"Long", at::kLong},   {"Int", at::kInt},       {"Byte", at::kByte}, {"Bool", at::kBool}};
  const std::string_view name = absl::StripPrefix(absl::StripPrefix(storage.Item(1).text, "torch."), "cuda.");
  const auto found = types.find(absl::StripSuffix(name, "Storage"));
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

const Pickled* RebuildCall(const Pickled* value) {
  return value->text.starts_with("torch._utils._rebuild_parameter") ? &value->Item(0) : value;
}

// Five pickles: a magic number, a version, the machine, the value and its storages' keys.
absl::StatusOr<std::vector<Pickle>> ParseLegacyHead(std::string_view bytes) {
  std::vector<Pickle> pickles;
  while (pickles.size() < 5) {
    ASSIGN_OR_RETURN(Pickle pickle, Pickle::Parse(bytes));
    bytes.remove_prefix(pickles.emplace_back(std::move(pickle)).size());
  }
  return pickles;
}

// At ZeRO stage 3 each rank has a part of each parameter, and the module's own tensors are empty.
bool LacksItsParameters(const Pickled& saved) {
  const Pickled& module = saved["module"];
  const auto is_empty = [](const auto& entry) { return TorchFile::Shape(*entry.second) == std::vector<int64_t>{0}; };
  const bool is_deepspeeds = !saved["ds_version"].text.empty() || !saved["param_shapes"].items.empty();
  return is_deepspeeds && 2 * std::ranges::count_if(module.entries, is_empty) >= std::ssize(module.entries);
}

}  // namespace

TorchFile::TorchFile(Pickle pickle, ReadStorage read_storage)
    : pickle_(std::move(pickle)), root_(&pickle_->root()), read_storage_(std::move(read_storage)) {}

// After the pickles comes each storage, after the number of its elements.
absl::StatusOr<TorchFile> TorchFile::OpenLegacy(int64_t size, const ReadRange& read) {
  constexpr int64_t kLongestHead = 256 << 20;
  absl::StatusOr<std::vector<Pickle>> pickles;
  for (int64_t length = 1 << 20;; length *= 4) {
    ASSIGN_OR_RETURN(const std::string head, read(0, std::min(length, size)));
    pickles = ParseLegacyHead(head);
    if (pickles.ok() || length >= std::min(size, kLongestHead)) break;
  }
  RETURN_IF_ERROR(pickles.status());
  std::map<std::string_view, int64_t> element_bytes;
  for (const Pickled& value : (*pickles)[3].values()) {
    if (const auto type = TypeOf(value); type && value.kind == Pickled::Kind::kReference)
      element_bytes[value.Item(2).text] = static_cast<int64_t>(c10::elementSize(*type));
  }
  int64_t offset = 0;
  for (const Pickle& pickle : *pickles) offset += static_cast<int64_t>(pickle.size());
  std::map<std::string, std::pair<int64_t, int64_t>> ranges;
  for (const Pickled* key : (*pickles)[4].root().items) {
    int64_t elements = -1;
    if (offset + 8 <= size) {
      ASSIGN_OR_RETURN(const std::string count, read(offset, 8));
      count.copy(reinterpret_cast<char*>(&elements), 8);
    }
    offset += 8;
    const int64_t each = element_bytes[key->text];
    if (each == 0 || elements < 0 || elements > (size - offset) / each)
      return BadInput("it is damaged or cut short. Copy it again.");
    ranges[key->text] = {offset, elements * each};
    offset += elements * each;
  }
  return TorchFile(std::move((*pickles)[3]), [ranges, read](const std::string& key) -> absl::StatusOr<std::string> {
    const auto range = ranges.find(key);
    if (range == ranges.end()) return BadInput("its storage is missing.");
    return read(range->second.first, range->second.second);
  });
}

absl::StatusOr<TorchFile> TorchFile::OpenUnzipped(std::string_view bytes) {
  return OpenLegacy(std::ssize(bytes),
                    [bytes](int64_t offset, int64_t size) { return std::string(bytes.substr(offset, size)); });
}

absl::StatusOr<TorchFile> TorchFile::OpenZip(const Path& path) {
  const absl::StatusOr<ZipFile> zip = ZipFile::Open(path);
  if (absl::IsDataLoss(zip.status())) return BadInput(zip.status().message(), " Copy it again.");
  RETURN_IF_ERROR(zip.status());
  const std::vector<std::string> names = zip->Names();
  const auto index =
      std::ranges::find(names, "data.pkl", [](const std::string& name) { return Path(name).filename().string(); });
  if (index == names.end()) return BadInput("it is a zip archive with no data.pkl. Give a file that torch.save wrote.");
  const std::string folder = index->substr(0, index->rfind('/') + 1);
  if (zip->Read(folder + "byteorder").value_or("little") != "little")
    return BadInput("it is big-endian. Load and save it with PyTorch on this kind of machine.");
  ASSIGN_OR_RETURN(const std::string pickled, zip->Read(*index));
  ASSIGN_OR_RETURN(Pickle pickle, Pickle::Parse(pickled));
  return TorchFile(std::move(pickle),
                   [zip = *zip, folder](const std::string& key) { return zip.Read(folder + "data/" + key); });
}

absl::StatusOr<TorchFile> TorchFile::OpenSafetensors(const Path& path) {
  absl::StatusOr<SafetensorsFile> opened = dalle2::OpenSafetensors(path);
  if (absl::IsDataLoss(opened.status())) return BadInput(opened.status().message(), " Download or copy it again.");
  RETURN_IF_ERROR(opened.status());
  TorchFile file;
  const absl::StatusOr<const Pickled*> root = DescribeSafetensors(*opened, file.made_);
  RETURN_IF_ERROR(At(path.string(), root.status()));
  file.root_ = *root;
  file.read_storage_ = [stored = std::make_shared<SafetensorsFile>(*std::move(opened))](
                           const std::string& key) -> absl::StatusOr<std::string> {
    const SafetensorsEntry& entry = stored->entries.at(key);
    std::string bytes(entry.bytes, 0);
    RETURN_IF_ERROR(stored->file.ReadAt(entry.offset, entry.bytes, bytes.data()));
    return bytes;
  };
  return file;
}

absl::StatusOr<TorchFile> TorchFile::Open(const Path& path) {
  ASSIGN_OR_RETURN(TorchFile file, OpenAsSaved(path));
  if (LacksItsParameters(file.root())) {
    return BadInput(path.string(),
                    " holds no weights, as after a save with ZeRO stage 3. Import what DeepSpeed's "
                    "zero_to_fp32.py makes of its folder.");
  }
  const absl::StatusOr<const Pickled*> root = Unwrap(file.root(), file.made_, file.notes_);
  RETURN_IF_ERROR(At(path.string(), root.status()));
  file.root_ = *root;
  return file;
}

absl::StatusOr<TorchFile> TorchFile::OpenAsSaved(const Path& path) {
  ASSIGN_OR_RETURN(File opened, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const int64_t size, opened.Size());
  const auto read = [file = std::make_shared<File>(std::move(opened))](int64_t offset,
                                                                       int64_t count) -> absl::StatusOr<std::string> {
    std::string bytes(count, 0);
    RETURN_IF_ERROR(file->ReadAt(offset, count, bytes.data()));
    return bytes;
  };
  ASSIGN_OR_RETURN(const std::string start, read(0, std::min<int64_t>(size, 32)));
  if (KindOfFile(start) == "a safetensors file") return OpenSafetensors(path);
  // The first pickle is a magic number. From protocol 4 on, a frame's header comes before it.
  const bool is_legacy = start.starts_with('\x80') && absl::StrContains(start, "\x8a\x0a\x6c\xfc");
  if (!is_legacy && !start.starts_with("PK")) {
    const std::string_view kind = size == 0 ? "empty" : KindOfFile(start);
    return BadInput(path.string(), " is ", kind.empty() ? "not a PyTorch file" : kind,
                    ". Give a file that torch.save wrote, or safetensors.");
  }
  absl::StatusOr<TorchFile> file = is_legacy ? OpenLegacy(size, read) : OpenZip(path);
  RETURN_IF_ERROR(At(path.string(), file.status()));
  return file;
}

bool TorchFile::IsTensor(const Pickled& value) {
  const Pickled& call = *RebuildCall(&value);
  return call.kind == Pickled::Kind::kCall && absl::StripSuffix(call.text, "_v2") == "torch._utils._rebuild_tensor" &&
         TypeOf(call.Item(0));
}

std::vector<int64_t> TorchFile::Shape(const Pickled& value) { return Integers(RebuildCall(&value)->Item(2)); }

absl::StatusOr<at::Tensor> TorchFile::Tensor(const Pickled& value) const {
  if (!IsTensor(value)) return BadInput("it is not a plain tensor, or is of a type that is not supported.");
  const Pickled& call = *RebuildCall(&value);
  // The arguments are the storage, the offset, the sizes and the strides. A storage is ("storage", type, key, ...).
  const Pickled& storage = call.Item(0);
  const at::ScalarType type = *TypeOf(storage);
  const std::string& key = storage.Item(2).text;
  std::shared_ptr<std::string> bytes = flat_buffers_.contains(key) ? flat_buffers_.at(key) : nullptr;
  if (bytes == nullptr) {
    ASSIGN_OR_RETURN(std::string read, read_storage_(key));
    bytes = std::make_shared<std::string>(std::move(read));
  }
  const auto elements = static_cast<int64_t>(bytes->size() / c10::elementSize(type));
  try {
    const at::Tensor whole = at::from_blob(bytes->data(), {elements}, [bytes](void*) {}, type);
    at::Tensor tensor = whole.as_strided(Integers(call.Item(2)), Integers(call.Item(3)), call.Item(1).integer);
    if (tensor.numel() < elements) flat_buffers_[key] = bytes;
    return tensor;
  } catch (const c10::Error&) {
    return BadInput("its shape does not fit its storage.");
  }
}

}  // namespace dalle2
