#include "dalle2/compat/torch_file.h"

#include "dalle2/base/status.h"
#include "dalle2/io/zip.h"

namespace dalle2 {
namespace {

std::vector<int64_t> Integers(const Pickled& list) {
  std::vector<int64_t> values;
  std::ranges::transform(list.items, std::back_inserter(values), &Pickled::integer);
  return values;
}

}  // namespace

absl::StatusOr<TorchFile> TorchFile::Open(const Path& path) {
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
  if (call.kind != Pickled::Kind::kCall || call.text != "torch._utils._rebuild_tensor_v2")
    return BadInput("it is not a plain tensor.");
  // The arguments are the storage, the offset, the sizes and the strides. A storage is ("storage", type, key, ...).
  const Pickled& storage = call.Item(0);
  const std::map<std::string_view, at::ScalarType> types = {
      {"torch.FloatStorage", at::kFloat},       {"torch.DoubleStorage", at::kDouble}, {"torch.HalfStorage", at::kHalf},
      {"torch.BFloat16Storage", at::kBFloat16}, {"torch.LongStorage", at::kLong},     {"torch.IntStorage", at::kInt},
      {"torch.ByteStorage", at::kByte},         {"torch.BoolStorage", at::kBool}};
  const auto type = types.find(storage.Item(1).text);
  const auto file = files_.find(folder_ + "data/" + storage.Item(2).text);
  if (type == types.end() || file == files_.end())
    return BadInput("its storage is missing, or of a type that is not supported.");
  const auto elements = static_cast<int64_t>(file->second.size() / c10::elementSize(type->second));
  try {
    return at::from_blob(const_cast<char*>(file->second.data()), {elements}, type->second)
        .as_strided(Integers(call.Item(2)), Integers(call.Item(3)), call.Item(1).integer);
  } catch (const c10::Error&) {
    return BadInput("its shape does not fit its storage.");
  }
}

}  // namespace dalle2
