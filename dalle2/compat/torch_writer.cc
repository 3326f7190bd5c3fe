#include "dalle2/compat/torch_writer.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

c10::impl::GenericDict EmptyDict() { return c10::impl::GenericDict(c10::StringType::get(), c10::AnyType::get()); }

c10::IValue FromJson(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_null()) return {};
  if (json.is_array()) {
    std::vector<c10::IValue> items;
    std::transform(json.begin(), json.end(), std::back_inserter(items), FromJson);
    return c10::ivalue::Tuple::create(items);
  }
  const c10::impl::GenericDict dict = EmptyDict();
  for (const auto& [key, value] : json.items()) dict.insert(key, FromJson(value));
  return dict;
}

}  // namespace

absl::Status WriteTorchFile(const Path& path, const Json& entries, const std::string& key,
                            const TensorMap& state_dict) {
  const c10::impl::GenericDict tensors = EmptyDict();
  for (const auto& [name, tensor] : state_dict) tensors.insert(name, tensor);
  const c10::IValue value = FromJson(entries);
  value.toGenericDict().insert(key, tensors);

  std::string index;
  torch::jit::Pickler pickler([&](const char* bytes, size_t size) { index.append(bytes, size); }, nullptr, nullptr,
                              nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(value);
  pickler.stop();

  const Path draft = path.string() + ".draft";
  ASSIGN_OR_RETURN(File file, File::Create(draft));
  absl::Status status;
  caffe2::serialize::PyTorchStreamWriter zip([&](const void* bytes, size_t size) {
    if (status.ok()) status = file.Write({static_cast<const char*>(bytes), size});
    return size;
  });
  zip.writeRecord("data.pkl", index.data(), index.size());
  for (int i = 0; const at::Tensor& tensor : pickler.tensorData())
    zip.writeRecord(absl::StrCat("data/", i++), tensor.storage().data(), tensor.storage().nbytes());
  zip.writeEndOfFile();
  if (status.ok()) status = file.Sync();
  if (status.ok()) return RenameDurably(draft, path);
  RemoveTree(draft).IgnoreError();
  return status;
}

}  // namespace dalle2
