#include "dalle2/compat/weights_file.h"

#include <set>

#include "dalle2/base/status.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/compat/wrappers.h"
#include "dalle2/io/formats/file_kind.h"
#include "dalle2/io/formats/model_files.h"
#include "dalle2/io/formats/safetensors.h"

namespace dalle2 {
namespace {

absl::StatusOr<TensorMap> ReadSafetensors(const Path& path, const std::function<bool(std::string_view)>& wanted) {
  const std::map<std::string_view, at::ScalarType> types = {
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf}, {"BF16", at::kBFloat16}};
  const absl::StatusOr<SafetensorsFile> file = OpenSafetensors(path);
  if (absl::IsDataLoss(file.status())) return BadInput(file.status().message(), " Download or copy it again.");
  RETURN_IF_ERROR(file.status());
  TensorMap tensors;
  for (const auto& [key, entry] : file->entries) {
    const auto type = types.find(entry.dtype);
    if (type == types.end() || !wanted(key)) continue;
    auto bytes = static_cast<double>(c10::elementSize(type->second));
    for (const int64_t size : entry.shape) bytes *= size < 0 ? NAN : static_cast<double>(size);
    if (bytes != static_cast<double>(entry.bytes))
      return BadInput(path.string(), " is damaged: ", key, " does not fit its shape. Download or copy it again.");
    const at::Tensor tensor = at::empty(entry.shape, type->second);
    RETURN_IF_ERROR(file->file.ReadAt(entry.offset, entry.bytes, tensor.data_ptr()));
    tensors[key] = tensor.to(at::kFloat);
  }
  return tensors;
}

// A module's attributes are its tensors and its children.
void FindTensors(const Pickled& value, const std::string& name, std::set<const Pickled*>& seen,
                 std::map<std::string, const Pickled*>& found) {
  if (TorchFile::IsTensor(value)) {
    found[WithoutWrapperNames(name)] = &value;
  } else if (name.size() < 500 && seen.insert(&value).second) {
    for (const auto& [key, child] : (value.entries.empty() && value.state != nullptr ? *value.state : value).entries) {
      const bool is_container = key->text == "_modules" || key->text == "_parameters";
      if (!key->text.empty())
        FindTensors(*child, is_container ? name : absl::StrCat(name, name.empty() ? "" : ".", key->text), seen, found);
    }
  }
}

absl::StatusOr<TensorMap> ReadTensors(const TorchFile& file, const Pickled& value,
                                      const std::function<bool(std::string_view)>& wanted) {
  std::set<const Pickled*> seen;
  std::map<std::string, const Pickled*> found;
  FindTensors(value, "", seen, found);
  TensorMap tensors;
  for (const auto& [name, pickled] : found) {
    if (!wanted(name)) continue;
    const absl::StatusOr<at::Tensor> tensor = file.Tensor(*pickled);
    RETURN_IF_ERROR(At(name, tensor.status()));
    if (tensor->is_floating_point())
      tensors[name] = tensor->to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).contiguous();
  }
  return tensors;
}

absl::StatusOr<TensorMap> IfFinite(TensorMap tensors, std::string_view file) {
  for (const auto& [name, tensor] : tensors) {
    if (!name.ends_with("attn_mask") && !tensor.isfinite().all().item<bool>())
      return BadInput(file, " is damaged: ", name, " is not finite. Download or copy it again.");
  }
  return tensors;
}

absl::StatusOr<TensorMap> ReadSome(const Path& path, const std::function<bool(std::string_view)>& wanted,
                                   bool* scripted) {
  TensorMap tensors;
  std::string start(16, 0);
  ASSIGN_OR_RETURN(const File opened, File::OpenToRead(path));
  opened.ReadAt(0, std::ssize(start), start.data()).IgnoreError();
  if (path.extension() == ".safetensors" || KindOfFile(start) == "a safetensors file") {
    ASSIGN_OR_RETURN(tensors, ReadSafetensors(path, wanted));
  } else {
    ASSIGN_OR_RETURN(const TorchFile file, TorchFile::OpenAsSaved(path));
    if (scripted != nullptr) *scripted = file.root().text.starts_with("__torch__.");
    const Pickled& deepspeeds = file.root()["module"];
    absl::StatusOr<TensorMap> read = ReadTensors(file, deepspeeds.entries.empty() ? file.root() : deepspeeds, wanted);
    RETURN_IF_ERROR(At(path.string(), read.status()));
    tensors = *std::move(read);
  }
  return IfFinite(std::move(tensors), path.string());
}

}  // namespace

absl::StatusOr<TensorMap> ReadWeightsFile(const Path& path, bool* scripted) {
  return ReadSome(path, [](std::string_view) { return true; }, scripted);
}

absl::StatusOr<TensorMap> WeightsIn(const TorchFile& file, const Pickled& value) {
  ASSIGN_OR_RETURN(TensorMap tensors, ReadTensors(file, value, [](std::string_view) { return true; }));
  return IfFinite(std::move(tensors), "it");
}

absl::StatusOr<TensorMap> ReadModelFolder(const Path& folder, const std::function<bool(std::string_view)>& wanted) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  TensorMap tensors;
  const std::vector<std::string> files = ChooseWeightFiles({names.begin(), names.end()});
  if (files.empty())
    return BadInput(folder.string(), " has no model.safetensors or pytorch_model.bin, or not all of their shards.");
  for (const std::string& name : files) {
    ASSIGN_OR_RETURN(TensorMap part, ReadSome(folder / name, wanted, nullptr));
    tensors.merge(part);
  }
  return tensors;
}

}  // namespace dalle2
