#include "dalle2/data/sample.h"

#include <cmath>

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/transform.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

template <typename T>
T* RowOf(const TensorMap& batch, std::string_view name, int64_t row) {
  const at::Tensor& tensor = batch.find(name)->second;
  return tensor.data_ptr<T>() + row * tensor.stride(0);
}

absl::Status FillPictures(const Record& record, const ReadPlan& plan, const DataConfig& config,
                          std::optional<uint64_t> seed, const TensorMap& batch, int64_t row, SampleFacts& facts) {
  ASSIGN_OR_RETURN(const EncodedImage image, EncodedImage::Open(record.picture, config.max_pixels()));
  facts.width = image.width();
  facts.height = image.height();
  facts.format = image.format();
  if (plan.channels > 0) {
    const at::Tensor& images = batch.at(keys::kImage);
    const Bucket size = {static_cast<int>(images.size(2)), static_cast<int>(images.size(1))};
    RETURN_IF_ERROR(FitPicture(image, config, size, plan.channels, seed, RowOf<uint8_t>(batch, keys::kImage, row)));
  }
  return plan.always_clip_image ? FitForClip(image, plan.clip_image_size, RowOf<uint8_t>(batch, keys::kClipImage, row))
                                : absl::OkStatus();
}

void FillEmbeddings(const Record& record, const ReadPlan& plan, const TensorMap& batch, int64_t row) {
  const auto copy = [&](const std::vector<float>& values, const char* key) {
    if (!values.empty()) std::ranges::copy(values, RowOf<float>(batch, key, row));
  };
  copy(record.text_embed, keys::kTextEmbed);
  copy(record.text_encodings, keys::kTextEncodings);
  if (plan.embed_is_tokens && !record.image_embed.empty()) {
    // Stored tokens are floats that count from 1, because a row of zeros marks a missing sample.
    const auto token = [](float stored) { return std::llround(stored) - 1; };
    std::ranges::transform(record.image_embed, RowOf<int64_t>(batch, keys::kImageTokens, row), token);
  } else {
    copy(record.image_embed, keys::kImageEmbed);
  }
}

void FillLatents(const LargeRows& rows, bool flipped, const TensorMap& batch, int64_t row) {
  const at::Tensor& means = batch.at(keys::kLatent);
  const int64_t channels = means.size(1);
  const int64_t places = means.stride(1);
  // Grids and metrics read squares and use only their latents' shape. A square may be larger than every bucket.
  const int64_t known = std::min(places, rows.latent_places);
  const float* stored = rows.latents.data() + (flipped ? 2 * channels * rows.latent_places : 0);
  for (const char* key : {keys::kLatent, keys::kLatentStd}) {
    for (int64_t channel = 0; channel < channels; ++channel, stored += rows.latent_places) {
      float* rest = std::copy_n(stored, known, RowOf<float>(batch, key, row) + channel * places);
      std::fill_n(rest, places - known, 0.0F);
    }
  }
}

}  // namespace

TensorMap EmptyBatch(int64_t samples, const ReadPlan& plan, const Bucket& size) {
  TensorMap batch;
  if (plan.channels > 0) batch[keys::kImage] = at::empty({samples, size.height, size.width, plan.channels}, at::kByte);
  if (plan.always_clip_image)
    batch[keys::kClipImage] = at::empty({samples, plan.clip_image_size, plan.clip_image_size, 3}, at::kByte);
  if (plan.always_tokens) batch[keys::kTokens] = at::empty({samples, plan.context_length}, at::kLong);
  if (plan.image_embed_dim > 0 && plan.embed_is_tokens) {
    batch[keys::kImageTokens] = at::empty({samples, plan.image_embed_dim}, at::kLong);
  } else if (plan.image_embed_dim > 0) {
    batch[keys::kImageEmbed] = at::empty({samples, plan.image_embed_dim});
  }
  if (plan.text_embed_dim > 0) batch[keys::kTextEmbed] = at::empty({samples, plan.text_embed_dim});
  if (plan.text_encoding_dim > 0)
    batch[keys::kTextEncodings] = at::empty({samples, plan.text_tokens, plan.text_encoding_dim});
  if (plan.stores_latents) {
    const at::Tensor& images = batch.at(keys::kImage);
    const int64_t stride = plan.latent_stride;
    batch[keys::kLatent] = at::empty({samples, plan.latent_channels, images.size(1) / stride, images.size(2) / stride});
    batch[keys::kLatentStd] = at::empty_like(batch[keys::kLatent]);
  }
  return batch;
}

std::nullopt_t SkipPicture(const Record& record, const absl::Status& fault, const DataContext& context) {
  if (absl::IsOutOfRange(fault))
    return context.Skip(record, "oversized pictures", absl::StrCat(fault.message(), " (data.max_pixels)"));
  return context.Skip(record, "unreadable pictures", fault.message());
}

absl::StatusOr<std::optional<SampleFacts>> FillRow(const Record& record, const ReadPlan& plan,
                                                   const DataContext& context, std::optional<uint64_t> seed,
                                                   const TensorMap& batch, int64_t row) {
  if (record.load) {
    ASSIGN_OR_RETURN(const std::optional<Record> loaded, record.load());
    if (!loaded) return std::nullopt;
    return FillRow(*loaded, plan, context, seed, batch, row);
  }
  SampleFacts facts = {.key = record.key, .caption = ChooseCaption(record, context.config.captions(), seed)};
  if (plan.reads_pictures()) {
    if (const absl::Status is_image = context.CheckIsImage(record.picture); !is_image.ok())
      return SkipPicture(record, is_image, context);
    if (const absl::Status filled = FillPictures(record, plan, context.config, seed, batch, row, facts); !filled.ok())
      return SkipPicture(record, filled, context);
  }
  if (record.read_large_rows) {
    ASSIGN_OR_RETURN(const std::optional<LargeRows> rows, record.read_large_rows(record));
    if (!rows) return std::nullopt;
    if (plan.stores_latents) FillLatents(*rows, IsFlipped(context.config, seed), batch, row);
    if (!rows->text_encodings.empty())
      std::ranges::copy(rows->text_encodings, RowOf<float>(batch, keys::kTextEncodings, row));
  }
  if (batch.contains(keys::kCaption))
    std::ranges::copy(CutText(facts.caption, kCaptionBytes - 1), RowOf<int8_t>(batch, keys::kCaption, row));
  if (plan.always_tokens)
    facts.caption_cut = !plan.tokenizer->Encode(
        facts.caption, {RowOf<int64_t>(batch, keys::kTokens, row), static_cast<size_t>(plan.context_length)});
  FillEmbeddings(record, plan, batch, row);
  if (plan.metadata) facts.metadata = record.metadata;
  return facts;
}

}  // namespace dalle2
