#include "dalle2/compat/torch_file.h"

#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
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

}  // namespace

// Five pickles: a magic number, a version, the machine, the value and its storages' keys. Then each storage, after the
// number of its elements.
absl::StatusOr<TorchFile> TorchFile::OpenUnzipped(std::string_view bytes) {
  std::vector<Pickle> pickles;
  while (pickles.size() < 5) {
    ASSIGN_OR_RETURN(Pickle pickle, Pickle::Parse(bytes));
    bytes.remove_prefix(pickles.emplace_back(std::move(pickle)).size());
  }
  std::map<std::string_view, size_t> element_bytes;
  for (const Pickled& value : pickles[3].values()) {
    if (const auto type = TypeOf(value); type && value.kind == Pickled::Kind::kReference)
      element_bytes[value.Item(2).text] = c10::elementSize(*type);
  }
  std::map<std::string, std::string> files;
  for (const Pickled* key : pickles[4].root().items) {
    uint64_t elements = 0;
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&elements), sizeof elements));
    const size_t each = element_bytes[key->text];
    if (each == 0 || elements > bytes.size() / each) return BadInput("it is damaged or cut short. Copy it again.");
    bytes.remove_prefix((files["data/" + key->text] = bytes.substr(0, elements * each)).size());
  }
  return TorchFile(std::move(pickles[3]), "", std::move(files));
}

absl::StatusOr<TorchFile> TorchFile::Open(const Path& path) {
  ASSIGN_OR_RETURN(const File opened, File::OpenToRead(path));
  if (std::string start(8, ' ');
      opened.ReadAt(0, 8, start.data()).ok() && start.starts_with("\x80\x02\x8a\x0a\x6c\xfc")) {
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
    absl::StatusOr<TorchFile> file = OpenUnzipped(bytes);
    RETURN_IF_ERROR(At(path.string(), file.status()));
    return file;
  }
  absl::StatusOr<std::map<std::string, std::string>> files = ReadZip(path);
  if (absl::IsDataLoss(files.status()))
    return BadInput(files.status().message(), " Give a file that torch.save wrote, or copy it again.");
  RETURN_IF_ERROR(files.status());
  const auto index =
      std::ranges::find_if(*files, [](const auto& file) { return Path(file.first).filename() == "data.pkl"; });
  if (index == files->end()) return BadInput(path.string(), " has no data.pkl. Give a file that torch.save wrote.");
  std::string folder = index->first.substr(0, index->first.rfind('/') + 1);
  if (const auto order = files->find(folder + "byteorder"); order != files->end() && order->second != "little") {
    return BadInput(path.string(), " is big-endian. Load and save it with PyTorch on this kind of machine.");
  }
  absl::StatusOr<Pickle> pickle = Pickle::Parse(index->second);
  RETURN_IF_ERROR(At(path.string(), pickle.status()));
  return TorchFile(*std::move(pickle), std::move(folder), *std::move(files));
}

absl::StatusOr<at::Tensor> TorchFile::Tensor(const Pickled& value) const {
  const Pickled& call = value.text.starts_with("torch._utils._rebuild_parameter") ? value.Item(0) : value;
  if (call.kind != Pickled::Kind::kCall || absl::StripSuffix(call.text, "_v2") != "torch._utils._rebuild_tensor")
    return BadInput("it is not a plain tensor.");
  // The arguments are the storage, the offset, the sizes and the strides. A storage is ("storage", type, key, ...).
  const Pickled& storage = call.Item(0);
  const std::optional<at::ScalarType> type = TypeOf(storage);
  const auto file = files_.find(folder_ + "data/" + storage.Item(2).text);
  if (!type || file == files_.end()) return BadInput("its storage is missing, or of a type that is not supported.");
  const auto elements = static_cast<int64_t>(file->second.size() / c10::elementSize(*type));
  try {
    return at::from_blob(const_cast<char*>(file->second.data()), {elements}, *type)
        .as_strided(Integers(call.Item(2)), Integers(call.Item(3)), call.Item(1).integer);
  } catch (const c10::Error&) {
    return BadInput("its shape does not fit its storage.");
  }
}

}  // namespace dalle2
