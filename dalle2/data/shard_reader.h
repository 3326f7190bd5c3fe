// One WebDataset shard as a stream of samples, each joined with its embeddings.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/shard_list.h"
#include "dalle2/data/skip_log.h"
#include "dalle2/io/npy.h"
#include "dalle2/io/tar.h"

namespace dalle2 {

// A sample before its picture is decoded.
struct Record {
  std::string name;  // For messages: the shard and the key.
  std::string picture;
  std::vector<float> image_embed;
  std::vector<float> text_encodings;  // [tokens, text_embed_dim]

  int64_t bytes() const { return std::ssize(picture) + 4 * (std::ssize(image_embed) + std::ssize(text_encodings)); }
};

struct ReadOptions {
  SampleSpec spec;
  int64_t text_tokens = 0;
  int index_width = 4;
  // Whether a sample belongs to the split that is being read.
  std::function<bool(const Shard&, std::string_view key)> wanted;
  SkipLog* skipped = nullptr;
};

// Opens a shard's embedding files and checks their shapes. A file that is not needed, or is cut inside its header,
// stays empty.
struct ShardEmbeddings {
  static absl::StatusOr<ShardEmbeddings> Open(const Shard& shard, const ReadOptions& options);

  std::optional<NpyRows> image;
  std::optional<NpyRows> text;
};

class ShardReader {
 public:
  // Both must outlive the reader. It starts at `position`.
  static absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, const ReadOptions& options,
                                                           int64_t position = 0);

  // The next usable sample, or nothing at the end. A damaged shard ends after its last whole sample.
  absl::StatusOr<std::optional<Record>> Next();

  // Samples passed so far, usable or not.
  int64_t position() const { return position_; }

 private:
  // The members that share a key.
  struct Group {
    std::string key;
    bool wanted = false;
    bool keeps_numbering = true;
    std::optional<std::string> picture;
    std::optional<std::string> embedding;
  };

  ShardReader(const Shard& shard, const ReadOptions& options) : shard_(shard), options_(options) {}

  absl::Status Advance();
  absl::Status EndIfDamaged(const absl::Status& status);
  absl::StatusOr<std::optional<Group>> NextGroup(bool read);
  absl::StatusOr<std::optional<Record>> Join(Group group) const;
  absl::StatusOr<std::optional<std::vector<float>>> Row(const Group& group, const std::optional<NpyRows>& rows,
                                                        const Path& file) const;
  std::nullopt_t Skip(const Group& group, std::string_view kind, std::string_view why) const;

  const Shard& shard_;
  const ReadOptions& options_;
  ShardEmbeddings embeddings_;
  std::unique_ptr<TarReader> tar_;  // Null at the end.
  std::string key_;                 // Of the member that the tar stands at.
  std::string extension_;
  std::optional<std::string> key_stem_;  // What comes before the row's digits in the first key.
  int64_t position_ = 0;
};

}  // namespace dalle2
