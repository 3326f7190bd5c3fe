#include "dalle2/data/batch.h"

namespace dalle2 {

std::vector<std::string> CaptionsOf(const TensorMap& batch) {
  if (!batch.contains(keys::kCaption)) return {};
  std::vector<std::string> captions;
  for (const at::Tensor& row : batch.at(keys::kCaption).unbind())
    captions.emplace_back(static_cast<const char*>(row.const_data_ptr()));
  return captions;
}

TensorMap NegativeOf(const TensorMap& batch) {
  TensorMap negative;
  for (const auto& [from, to] : {std::pair{keys::kNegativeTokens, keys::kTokens},
                                 {keys::kNegativeImageEmbed, keys::kImageEmbed},
                                 {keys::kNegativeTextEmbed, keys::kTextEmbed},
                                 {keys::kNegativeTextEncodings, keys::kTextEncodings}}) {
    if (batch.contains(from)) negative[to] = batch.at(from);
  }
  return negative;
}

TensorMap ToModelInput(const TensorMap& batch, at::Device device) {
  TensorMap input = batch;
  input.erase(keys::kCaption);
  input = ToDevice(input, device);
  for (auto& [name, tensor] : input) {
    if (tensor.scalar_type() == at::kByte) tensor = tensor.permute({0, 3, 1, 2}).to(at::kFloat) / 255;
  }
  if (batch.contains(keys::kTokens)) input[keys::kTokenCounts] = (batch.at(keys::kTokens) != 0).sum(1);
  return input;
}

}  // namespace dalle2
