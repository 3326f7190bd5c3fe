#include "dalle2/training/grid_inputs.h"

#include <map>

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

std::string BytesOf(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

}  // namespace

absl::StatusOr<TensorMap> FirstBatch(const Dataset& data, const Reading& reading) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, data.Open(reading));
  ASSIGN_OR_RETURN(const Batch batch, source->Next());
  return batch.tensors;
}

absl::StatusOr<std::vector<std::string>> FindCaptions(const TrainingData& data, const Reading& reading,
                                                      const at::Tensor& images) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Dataset> captioned, data.open_captioned());
  ASSIGN_OR_RETURN(const TensorMap batch, FirstBatch(*captioned, reading));
  // A sample with a bad caption is skipped only there, so the two batches are matched by their pixels.
  std::multimap<std::string, std::string> by_pixels;
  for (int64_t i = 0; const std::string& caption : CaptionsOf(batch))
    by_pixels.emplace(BytesOf(batch.at(keys::kImage)[i++]), caption);
  std::vector<std::string> captions;
  for (const at::Tensor& image : images.unbind()) {
    const auto found = by_pixels.extract(BytesOf(image));
    captions.push_back(found ? found.mapped() : "");
  }
  if (std::ranges::all_of(captions, &std::string::empty)) captions.clear();
  return captions;
}

TensorMap BroadcastBatch(Communicator& group, const TensorMap& batch) {
  nlohmann::json own_index = nlohmann::json::object();
  for (const auto& [name, tensor] : batch)
    own_index[name] = {{"type", static_cast<int>(tensor.scalar_type())}, {"shape", tensor.sizes().vec()}};
  const nlohmann::json index = nlohmann::json::parse(Broadcast(group, own_index.dump()));
  TensorMap shared;
  for (const auto& [name, entry] : index.items()) {
    std::string bytes = Broadcast(group, group.rank() == 0 ? BytesOf(batch.at(name)) : "");
    const auto type = static_cast<at::ScalarType>(entry["type"].get<int>());
    shared[name] = at::from_blob(bytes.data(), entry["shape"].get<std::vector<int64_t>>(), type).clone();
  }
  return shared;
}

}  // namespace dalle2
