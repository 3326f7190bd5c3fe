#include "dalle2/compat/torch_writer.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "dalle2/base/status.h"

namespace dalle2 {

absl::Status WriteTorchFile(const Path& path, const c10::IValue& value) {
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
