// From a record to a row of a batch. A batch holds those of these that its spec asks for:
//   image           uint8 [samples, image_size, image_size, channels]
//   clip_image      uint8 [samples, clip_image_size, clip_image_size, 3], never augmented
//   tokens          int64 [samples, context_length]
//   image_embed     [samples, image_embed_dim]
//   text_embed      [samples, text_embed_dim]
//   text_encodings  [samples, text_tokens, text_encoding_dim]
//   caption         int8 [samples, kCaptionBytes], padded with zeros. Only in batches that are not for training.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

inline constexpr int64_t kCaptionBytes = 1024;

// Of a batch, or none.
std::vector<std::string> CaptionsOf(const TensorMap& batch);

TensorMap EmptyBatch(int64_t samples, const SampleSpec& spec, const DataConfig& config);

// What went into a row.
struct SampleFacts {
  std::string key;
  std::string caption;
  bool caption_cut = false;  // To the context's length.
  int width = 0;
  int height = 0;
  std::string_view format;
};

// Gives nothing, and notes why, if the sample has to be skipped. With a seed it applies the config's augmentation.
absl::StatusOr<std::optional<SampleFacts>> FillRow(const Record& record, const SampleSpec& spec,
                                                   const DataContext& context, std::optional<uint64_t> seed,
                                                   const TensorMap& batch, int64_t row);

// Notes why the picture of `record` could not be opened or decoded.
std::nullopt_t SkipPicture(const Record& record, const absl::Status& fault, const DataContext& context);

}  // namespace dalle2
