#include "dalle2/data/layout.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

StorageOptions OptionsOf(const DataConfig::Remote& remote, std::shared_ptr<Catalog> catalog) {
  return {.request = {.timeout_s = remote.timeout_s(), .interruptible = true},
          .retries = remote.retries(),
          .cache_folder = remote.cache_dir(),
          .cache_bytes = std::llround(remote.cache_gib() * (1 << 30)),
          .catalog = std::move(catalog)};
}

bool IsSound(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float v) { return std::isfinite(v); }) &&
         std::ranges::any_of(values, [](float v) { return v != 0; });
}

}  // namespace

absl::Status ReadPlan::ComputeImageEmbeds() {
  if (std::exchange(image_embed_dim, 0) <= 0) return absl::OkStatus();
  always_clip_image = true;
  if (clip_image_size > 0) return absl::OkStatus();
  return BadInput(
      "the model needs image embeddings, and the data has none. Set encoder.clip to compute them, or "
      "data.image_embeddings_url.");
}

absl::Status ReadPlan::ComputeText() {
  const int64_t wanted = std::max(std::exchange(text_embed_dim, 0), std::exchange(text_encoding_dim, 0));
  if (wanted <= 0) return absl::OkStatus();
  always_tokens = true;
  if (tokenizer != nullptr) return absl::OkStatus();
  return BadInput(
      "the model needs an encoder's reading of each caption, and the data does not hold that. Set encoder.clip, or for "
      "Imagen encoder.t5, to compute it, or ",
      "data.text_embeddings_url. A model needs none of each token if its cond_on_text_encodings or "
      "condition_on_text_encodings is false.");
}

DataContext::DataContext(DataConfig data, std::shared_ptr<Catalog> catalog)
    : config(std::move(data)), filter(config.filter()), storage(OptionsOf(config.remote(), std::move(catalog))) {}

std::optional<NumberedName> DataContext::NumberIn(std::string_view name) const {
  return config.order_version() == 1 ? SplitLastNumber(name) : SplitNumber(name);
}

absl::Status DataContext::CheckIsImage(std::string_view bytes) const {
  const std::string_view format = ImageFormatOf(bytes);
  if (format.empty()) return DecodeImage(bytes).status();
  return ReadsAsImage(format) ? absl::OkStatus() : BadInput("it is a .", format, " file, and data.order_version is 1");
}

bool DataContext::ReadsAsImage(std::string_view extension) const {
  return IsPictureExtension(extension) && (config.order_version() > 1 || !IsTiffOrGif(extension));
}

std::nullopt_t DataContext::Skip(const Record& record, std::string_view kind, std::string_view why) const {
  skipped.Note(kind, absl::StrCat(record.name, ": ", why));
  return std::nullopt;
}

std::optional<Record> DataContext::IfUsable(Record record, const ReadPlan& plan) const {
  if (record.caption && std::ssize(*record.caption) > kLongestCaption)
    return Skip(record, "overlong captions", "its caption has over 64 KiB");
  if (plan.always_tokens && !plan.optional_captions && !record.caption)
    return Skip(record, "samples with no caption", "it has no caption");
  for (const auto& [values, what] : {std::pair{&record.image_embed, "image embedding"},
                                     {&record.text_embed, "text embedding"},
                                     {&record.text_encodings, "text encoding"}}) {
    if (values->empty() || IsSound(*values)) continue;
    return Skip(record, "zero or non-finite embeddings", absl::StrCat("its ", what, " is all zeros, or not finite"));
  }
  if (record.caption ? absl::StripAsciiWhitespace(*record.caption).empty() : plan.always_tokens)
    skipped.Remark("empty captions", absl::StrCat(record.name, " has an empty caption, and is used with no text"));
  return record;
}

bool DataContext::PassesSize(const SampleMetadata& metadata, const std::function<std::string()>& name) const {
  if (filter.needs_size() && !metadata.ShorterSide())
    skipped.Remark("images of unknown size", absl::StrCat("data.filter drops ", name(), ", whose size cannot be read"));
  return filter.PassesSize(metadata);
}

}  // namespace dalle2
