#include "dalle2/encoders/encoders.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/text/bpe_tokenizer.h"

namespace dalle2 {
namespace {

absl::Status LoadTokenizer(const std::string& file, Encoders& encoders) {
  if (!file.empty()) {
    const absl::StatusOr<std::string> text = ReadFile(IsFolder(file) ? Path(file) / "tokenizer.json" : Path(file));
    RETURN_IF_ERROR(At("encoder.tokenizer", text.status()));
    absl::StatusOr<std::unique_ptr<Tokenizer>> own = MakeBpeTokenizer(*text);
    RETURN_IF_ERROR(At("encoder.tokenizer: " + file, own.status()));
    encoders.tokenizer = *std::move(own);
    encoders.spec.tokenizer = encoders.tokenizer.get();
  }
  encoders.identity.push_back(
      Identity("tokenizer", file.empty() ? "OpenAI's" : file, encoders.spec.tokenizer->fingerprint()));
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> EncoderNames(const EncoderConfig& encoder) {
  std::vector<std::string> names = {encoder.clip(), encoder.t5(), encoder.vae(), encoder.tokenizer()};
  std::erase(names, "");
  return names;
}

absl::StatusOr<Encoders> Encoders::Load(const Family& family, const EncoderConfig& encoder, const Path& run_folder,
                                        const SampleSpec& wanted) {
  Encoders all = {.spec = wanted};
  if (!encoder.clip().empty()) {
    ASSIGN_OR_RETURN(all.clip, FrozenClip::Load(encoder, run_folder));
    ASSIGN_OR_RETURN(all.spec, all.clip->WithOwnInputs(wanted));
    all.identity = all.clip->identity();
  } else if (!encoder.t5().empty()) {
    ASSIGN_OR_RETURN(all.t5, FrozenT5::Load(encoder));
    ASSIGN_OR_RETURN(all.spec, all.t5->WithOwnInputs(wanted, family.Inputs().t5_dim_key));
    all.identity = all.t5->identity();
    if (wanted.empty_text_encoding) all.empty_text_encoding = all.t5->EncodeEmptyCaption();
  } else if (family.Inputs().tokenizer && all.spec.tokenizer != nullptr) {
    RETURN_IF_ERROR(LoadTokenizer(encoder.tokenizer(), all));
    RETURN_IF_ERROR(family.CheckTokenizer(*all.spec.tokenizer));
  } else if (all.spec.tokenizer != nullptr) {
    all.identity = {Identity("tokenizer", "OpenAI's", all.spec.tokenizer->fingerprint())};
  }
  if (encoder.vae().empty()) return all;
  ASSIGN_OR_RETURN(all.vae, FrozenVae::Load(encoder.vae(), run_folder, encoder));
  RETURN_IF_ERROR(all.vae->CheckFits(family));
  all.spec.channels = static_cast<int>(all.vae->shape().channels);
  all.identity.push_back(all.vae->identity());
  return all;
}

TensorMap Encoders::Encode(const Family& family, TensorMap batch, const Executor::Options& options) const {
  if (clip != nullptr) batch = clip->Encode(std::move(batch), options);
  if (t5 != nullptr) batch = t5->Encode(std::move(batch), options);
  if (empty_text_encoding.defined() && batch.contains(keys::kTextEncodings)) {
    const int64_t samples = batch[keys::kTextEncodings].size(0);
    batch[keys::kEmptyTextEncoding] = ToDevice(empty_text_encoding, options.device).expand({samples, -1, -1});
  }
  // Latents that the loader gave were stored.
  if (batch.contains(keys::kLatent)) {
    const double scale = family.Inputs().latent_scale;
    for (const char* key : {keys::kLatent, keys::kLatentStd}) batch[key] = batch.at(key) * scale;
    return batch;
  }
  if (vae == nullptr) return batch;
  const at::NoGradGuard no_grad;
  family.Encode(vae->ForEncoding(options.device, options.precision), batch);
  return batch;
}

at::Tensor Encoders::Decode(const Family& family, const at::Tensor& generated) const {
  if (vae == nullptr) return generated;
  const at::NoGradGuard no_grad;
  return family.Decode(vae->On(generated.device()), generated);
}

}  // namespace dalle2
