// One way in which data is stored. Each offers shards: runs of samples that are read from start to end, and that
// lanes share out. A shard is a tar, a Parquet row group, a part of a folder's images, or a range of rows.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/filter.h"
#include "dalle2/data/metadata.h"
#include "dalle2/data/skip_log.h"
#include "dalle2/data/split.h"
#include "dalle2/data/splits.h"
#include "dalle2/io/transport/storage.h"
#include "dalle2/text/tokenizer.h"

namespace dalle2 {

inline constexpr int64_t kLargestPicture = 256 << 20;  // Bytes of its file.
inline constexpr int64_t kLongestCaption = 64 << 10;

// What a model and its frozen encoders want of each sample, whatever the data holds. A length of 0 means none.
struct SampleSpec {
  // For commands that have no model: whatever is stored, if anything.
  static constexpr int64_t kAsStored = -1;

  int channels = 3;  // Of the image.
  int64_t image_embed_dim = 0;
  bool embed_is_tokens = false;  // The stored "embedding" is a VAE's codes, and the batch gets them as image_tokens.
  int64_t text_embed_dim = 0;
  int64_t text_encoding_dim = 0;     // Of each token.
  int64_t latent_channels = 0;       // Of a VAE's latent of the image.
  int64_t latent_stride = 0;         // Pixels on each side of one place of that latent.
  bool empty_text_encoding = false;  // T5's encoding of the empty caption too.
  bool captions = false;             // Read them, even if no tokens are made of them.
  bool optional_captions = false;    // A sample with none gets the tokens of an empty one, and is not skipped.
  bool metadata = false;             // Give each record all of its metadata.

  // What the frozen encoders take in place of embeddings that are not stored.
  int clip_image_size = 0;
  int context_length = 0;
  const Tokenizer* tokenizer = nullptr;
  // Give them those inputs even if embeddings are stored.
  bool always_clip_image = false;
  bool always_tokens = false;

  bool operator==(const SampleSpec&) const = default;
};

// A SampleSpec resolved against one data source. An embedding that the source stores has its real length here. One that
// it lacks has length 0, and the input of the encoder that computes it is read instead.
struct ReadPlan : SampleSpec {
  int64_t text_tokens = 0;  // The number of tokens in a stored text encoding.
  bool stores_latents = false;

  // Each leaves an embedding to a frozen encoder. It is an error if the model needs the embedding and has no encoder.
  absl::Status ComputeImageEmbeds();
  absl::Status ComputeText();

  bool reads_pictures() const { return channels > 0 || always_clip_image; }
  bool reads_captions() const { return captions || always_tokens; }
  bool operator==(const ReadPlan&) const = default;
};

// What `embed` stored of a sample, and is too large to wait in a shuffle's window.
struct LargeRows {
  std::vector<float> latents;         // [1, or 2 with the mirror image, mean and deviation, latent_channels, places]
  int64_t latent_places = 0;          // An image with fewer has the first of them.
  std::vector<float> text_encodings;  // [text_tokens, text_encoding_dim]
};

// A sample before its image is decoded.
struct Record {
  std::string key;
  std::string name;  // For messages.
  std::string picture;
  std::optional<std::string> caption;  // UTF-8.
  bool caption_per_line = false;
  std::vector<float> image_embed;
  std::vector<float> text_embed;
  std::vector<float> text_encodings;  // [tokens, text_encoding_dim]
  SampleMetadata metadata;            // If the plan asks for it.
  // If set, the record is still empty, and this reads it. It gives nothing if the sample is skipped.
  std::function<absl::StatusOr<std::optional<Record>>()> load;
  // If set, it takes this record once that is loaded. It gives nothing if the sample is skipped.
  std::function<absl::StatusOr<std::optional<LargeRows>>(const Record&)> read_large_rows;
  // If `load` is set, this gives the image's size without reading all of it.
  std::function<absl::StatusOr<SampleMetadata>()> read_size;

  int64_t bytes() const {
    return std::ssize(picture) + (caption ? std::ssize(*caption) : 0) +
           4 * (std::ssize(image_embed) + std::ssize(text_embed) + std::ssize(text_encodings));
  }
};

// What the layouts of one data set share. It must outlive them.
struct DataContext {
  DataContext(DataConfig data, std::shared_ptr<Catalog> catalog);

  // The number in a shard's name, as this data.order_version reads it.
  std::optional<NumberedName> NumberIn(std::string_view name) const;
  // Whether this data.order_version takes a file with that extension for an image.
  bool ReadsAsImage(std::string_view extension) const;
  // An error unless it takes a file that starts with these bytes for one.
  absl::Status CheckIsImage(std::string_view bytes) const;

  // Notes something beside the data that is not read. Collection::Check reports it, so that only one rank does.
  void NoteUnread(std::string text) const { unread.push_back(std::move(text)); }

  // Notes why `record` is skipped.
  std::nullopt_t Skip(const Record& record, std::string_view kind, std::string_view why) const;
  // `record`, if it has all that `plan` asks for, and no embedding is zero or not finite.
  std::optional<Record> IfUsable(Record record, const ReadPlan& plan) const;
  // Whether a sample passes the filter's tests of its size. It remarks on one whose size is unknown, by its `name`.
  bool PassesSize(const SampleMetadata& metadata, const std::function<std::string()>& name) const;

  const DataConfig config;
  const SampleFilter filter;
  const Storage storage;
  mutable SkipLog skipped;
  mutable std::vector<std::string> unread;
};

struct Shard {
  std::string name;       // For messages.
  uint64_t id = 0;        // The same wherever the data set is moved.
  uint64_t split_id = 0;  // What FileSplits takes. A file that is listed twice has two ids, and one split_id.
  Split split = Split::kAll;
  // Its place, as its layout counts.
  int64_t file = 0;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t samples = 0;                // Of the split, if the layout can seek or they have been counted.
  std::optional<double> first_place;  // Of a part of a folder.
};

class ShardReader {
 public:
  virtual ~ShardReader() = default;
  // The next sample that passes data.filter and is not known to be unusable, or nothing at the end.
  virtual absl::StatusOr<std::optional<Record>> Next() = 0;
  // Samples passed so far, usable or not.
  virtual int64_t position() const = 0;
};

class Layout {
 public:
  virtual ~Layout() = default;

  // "12 WebDataset shards"
  virtual std::string Describe() const = 0;
  // What its records hold.
  virtual const ReadPlan& read_plan() const = 0;
  // The models that made its embeddings, if `embed` wrote them.
  virtual std::vector<FrozenModel> Frozen() const { return {}; }
  // Looks for every fault that can be found without reading all of the data.
  virtual absl::Status Check() const { return absl::OkStatus(); }

  // What its splits depend on, apart from each sample's own name. Opened with this rule, more or less of the same data
  // leaves each sample in its split.
  virtual DataConfig::SplitRule SplitRule() const { return {}; }
  virtual std::vector<Shard> Shards(Split split) const = 0;
  // The samples of a split, if that is known without reading them. Some may turn out to be unusable.
  virtual std::optional<int64_t> Size(Split /*split*/) const { return std::nullopt; }
  // Such a layout can also start anywhere in a shard at little cost.
  bool can_seek() const { return Size(Split::kAll).has_value(); }
  // Starts at `position`. With an `order`, a folder deals its samples out to the shards in that order.
  virtual absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                            std::optional<uint64_t> order) const = 0;

  // All of the data, in the parts that identity.h compares and that `embed` writes a file for. Each can be opened as a
  // shard. A folder has no parts of its own: it is cut at these places, or else evenly.
  virtual std::vector<Shard> Parts(std::span<const double> cuts) const = 0;
  // What can be known of a part without reading it. With `only_names`, a folder looks at none of its files.
  virtual absl::StatusOr<DataPart> Stamp(const Shard& part, bool only_names) const = 0;
  // It may have to read the part. 0 if that would take too many requests.
  virtual absl::StatusOr<uint64_t> Digest(const Shard& part) const = 0;
  // The files of embeddings that are stored beside its images.
  virtual std::vector<Url> EmbeddingFiles() const { return {}; }
  // For a part whose stamp has no size. It reads up to `most` bytes, and gives `most` if it cannot tell.
  virtual absl::StatusOr<int64_t> MeasureBytes(const Shard& /*part*/, int64_t most) const { return most; }
};

}  // namespace dalle2
