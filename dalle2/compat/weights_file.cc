#include "dalle2/compat/weights_file.h"

#include <set>

#include "dalle2/base/status.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/io/safetensors.h"

namespace dalle2 {
namespace {

absl::StatusOr<TensorMap> ReadSafetensors(const Path& path) {
  const std::map<std::string_view, at::ScalarType> types = {
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf}, {"BF16", at::kBFloat16}};
  const absl::StatusOr<SafetensorsFile> file = OpenSafetensors(path);
  if (absl::IsDataLoss(file.status())) return BadInput(file.status().message(), " Download or copy it again.");
  RETURN_IF_ERROR(file.status());
  TensorMap tensors;
  for (const auto& [key, entry] : file->entries) {
    const auto type = types.find(entry.dtype);
    if (type == types.end()) continue;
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
void Collect(const TorchFile& file, const Pickled& value, const std::string& name, std::set<const Pickled*>& seen,
             TensorMap& tensors) {
  if (const absl::StatusOr<at::Tensor> tensor = file.Tensor(value); tensor.ok()) {
    if (tensor->is_floating_point())
      tensors[name] = tensor->to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).contiguous();
  } else if (name.size() < 500 && seen.insert(&value).second) {
    for (const auto& [key, child] : (value.entries.empty() && value.state != nullptr ? *value.state : value).entries) {
      if (!key->text.empty())
        Collect(file, *child, absl::StrCat(name, name.empty() ? "" : ".", key->text), seen, tensors);
    }
  }
}

}  // namespace

absl::StatusOr<TensorMap> ReadWeightsFile(const Path& path, bool* scripted) {
  TensorMap tensors;
  if (path.extension() == ".safetensors") {
    ASSIGN_OR_RETURN(tensors, ReadSafetensors(path));
  } else {
    ASSIGN_OR_RETURN(const TorchFile file, TorchFile::Open(path));
    if (scripted != nullptr) *scripted = file.root().text.starts_with("__torch__.");
    std::set<const Pickled*> seen;
    Collect(file, file.root(), "", seen, tensors);
  }
  for (const auto& [name, tensor] : tensors) {
    if (!name.ends_with("attn_mask") && !tensor.isfinite().all().item<bool>())
      return BadInput(path.string(), " is damaged: ", name, " is not finite. Download or copy it again.");
  }
  return tensors;
}

}  // namespace dalle2
