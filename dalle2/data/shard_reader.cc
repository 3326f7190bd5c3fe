#include "dalle2/data/shard_reader.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image.h"

namespace dalle2 {
namespace {

constexpr int64_t kLargestMember = 256 << 20;

bool IsPictureExtension(std::string_view extension) {
  return extension == "jpg" || extension == "jpeg" || extension == "png" || extension == "webp";
}

std::string_view BaseName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// The end of a key that gives its row.
std::string_view RowDigits(std::string_view key, size_t width) {
  const std::string_view digits = key.substr(key.find_last_not_of("0123456789") + 1);
  return digits.substr(digits.size() - std::min(digits.size(), width));
}

bool IsUsable(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float v) { return std::isfinite(v); }) &&
         std::ranges::any_of(values, [](float v) { return v != 0; });
}

absl::StatusOr<std::optional<NpyRows>> OpenRows(const Path& path, const std::vector<int64_t>& row_shape,
                                                std::string_view rule) {
  if (path.empty()) return std::nullopt;
  absl::StatusOr<NpyRows> rows = NpyRows::Open(path);
  if (absl::IsDataLoss(rows.status())) return std::nullopt;
  RETURN_IF_ERROR(rows.status());
  if (!std::ranges::equal(std::span(rows->shape()).subspan(1), row_shape)) {
    return BadInput(path.string(), " has shape ", FormatShape(rows->shape()), ", and each row must be ",
                    FormatShape(row_shape), ". ", rule);
  }
  return *std::move(rows);
}

}  // namespace

absl::StatusOr<ShardEmbeddings> ShardEmbeddings::Open(const Shard& shard, const ReadOptions& options) {
  ShardEmbeddings files;
  ASSIGN_OR_RETURN(files.image, OpenRows(shard.image_embeddings, {options.spec.image_embed_dim},
                                         "Set decoder.unet.image_embed_dim to the length of the embeddings."));
  ASSIGN_OR_RETURN(files.text,
                   OpenRows(shard.text_embeddings, {options.text_tokens, options.spec.text_embed_dim},
                            "All files must be [rows, tokens, decoder.unet.text_embed_dim], with the same tokens."));
  return files;
}

absl::StatusOr<std::unique_ptr<ShardReader>> ShardReader::Open(const Shard& shard, const ReadOptions& options,
                                                               int64_t position) {
  std::unique_ptr<ShardReader> reader(new ShardReader(shard, options));
  ASSIGN_OR_RETURN(reader->embeddings_, ShardEmbeddings::Open(shard, options));
  absl::StatusOr<std::unique_ptr<TarReader>> tar = TarReader::Open(shard.tar);
  RETURN_IF_ERROR(reader->EndIfDamaged(tar.status()));
  if (tar.ok()) {
    reader->tar_ = *std::move(tar);
    RETURN_IF_ERROR(reader->Advance());
  }
  while (reader->position_ < position && reader->tar_ != nullptr) RETURN_IF_ERROR(reader->NextGroup(false).status());
  return reader;
}

absl::Status ShardReader::EndIfDamaged(const absl::Status& status) {
  if (!absl::IsDataLoss(status)) return status;
  options_.skipped->Note("damaged shards", absl::StrCat("the rest of ", shard_.tar.string(), ": ", status.message()));
  tar_ = nullptr;
  return absl::OkStatus();
}

// Moves to the next member that is part of a sample. Its key ends at the first dot of its file name.
absl::Status ShardReader::Advance() {
  for (;;) {
    const absl::StatusOr<std::optional<std::string>> member = tar_->Next();
    if (!member.ok()) return EndIfDamaged(member.status());
    if (!member->has_value()) {
      tar_ = nullptr;
      return absl::OkStatus();
    }
    const std::string& name = **member;
    const size_t dot = name.find('.', name.rfind('/') + 1);
    if (dot == std::string::npos || BaseName(name).starts_with('.') || absl::StrContains(name, "__MACOSX/")) continue;
    key_ = name.substr(0, dot);
    extension_ = absl::AsciiStrToLower(name.substr(dot + 1));
    return absl::OkStatus();
  }
}

absl::StatusOr<std::optional<ShardReader::Group>> ShardReader::NextGroup(bool read) {
  if (tar_ == nullptr) return std::nullopt;
  Group group = {.key = key_, .wanted = read && options_.wanted(shard_, key_)};
  ++position_;
  // Were index_width too small, two keys would get one row. The digits before the row's then differ within a shard.
  if (const std::string_view row = RowDigits(key_, options_.index_width); !row.empty()) {
    const std::string_view stem = RowDigits(std::string_view(key_).substr(0, key_.size() - row.size()), key_.size());
    if (!key_stem_) key_stem_ = stem;
    group.keeps_numbering = stem == *key_stem_;
  }
  // An extension that comes again starts another sample with the same key.
  std::set<std::string> extensions;
  while (tar_ != nullptr && key_ == group.key && extensions.insert(extension_).second) {
    std::optional<std::string>* slot = nullptr;
    if (IsPictureExtension(extension_)) slot = &group.picture;
    if (extension_ == "npy" && shard_.image_embeddings.empty()) slot = &group.embedding;
    if (group.wanted && slot != nullptr && !slot->has_value() && tar_->size() <= kLargestMember) {
      absl::StatusOr<std::string> contents = tar_->Read();
      RETURN_IF_ERROR(EndIfDamaged(contents.status()));
      if (!contents.ok()) return std::nullopt;
      *slot = *std::move(contents);
    }
    RETURN_IF_ERROR(Advance());
  }
  return group;
}

std::nullopt_t ShardReader::Skip(const Group& group, std::string_view kind, std::string_view why) const {
  options_.skipped->Note(kind, absl::StrCat(group.key, " in ", shard_.tar.string(), ": ", why));
  return std::nullopt;
}

absl::StatusOr<std::optional<std::vector<float>>> ShardReader::Row(const Group& group,
                                                                   const std::optional<NpyRows>& rows,
                                                                   const Path& file) const {
  int64_t row = 0;
  if (!absl::SimpleAtoi(RowDigits(group.key, options_.index_width), &row)) {
    return Skip(group, "keys with no row", "its key does not end in the digits of its row");
  }
  if (!group.keeps_numbering) {
    return Skip(group, "keys with no row",
                absl::StrCat("the shard's keys differ before their last ", options_.index_width,
                             " digits, so those are not the row. Set data.index_width"));
  }
  if (!rows || row >= rows->whole_rows()) {
    return Skip(group, "missing embeddings", absl::StrCat(file.string(), " ends before row ", row));
  }
  return rows->Read(row);
}

absl::StatusOr<std::optional<Record>> ShardReader::Join(Group group) const {
  if (!group.picture) return Skip(group, "samples with no picture", "it has no .jpg, .png or .webp of up to 256 MiB");
  if (!LooksLikeImage(*group.picture))
    return Skip(group, "unreadable pictures", DecodeImage(*group.picture).status().message());
  Record record = {.name = absl::StrCat(group.key, " in ", shard_.tar.string()), .picture = *std::move(group.picture)};

  if (!shard_.image_embeddings.empty()) {
    ASSIGN_OR_RETURN(std::optional<std::vector<float>> row, Row(group, embeddings_.image, shard_.image_embeddings));
    if (!row) return std::nullopt;
    record.image_embed = *std::move(row);
  } else if (options_.spec.image_embed_dim > 0) {
    if (!group.embedding)
      return Skip(group, "missing embeddings", "it has no .npy, and data.image_embeddings_url is not set");
    absl::StatusOr<NpyArray> array = DecodeNpy(*group.embedding);
    if (!array.ok()) return Skip(group, "unreadable embeddings", absl::StrCat("its .npy: ", array.status().message()));
    if (std::ssize(array->values) != options_.spec.image_embed_dim) {
      return Skip(group, "unreadable embeddings",
                  absl::StrCat("its .npy has shape ", FormatShape(array->shape),
                               ", and decoder.unet.image_embed_dim is ", options_.spec.image_embed_dim));
    }
    record.image_embed = std::move(array->values);
  }
  if (options_.spec.image_embed_dim > 0 && !IsUsable(record.image_embed)) {
    return Skip(group, "zero or non-finite embeddings", "its image embedding is all zeros, or not finite");
  }
  if (!shard_.text_embeddings.empty()) {
    ASSIGN_OR_RETURN(std::optional<std::vector<float>> row, Row(group, embeddings_.text, shard_.text_embeddings));
    if (!row) return std::nullopt;
    if (!IsUsable(*row))
      return Skip(group, "zero or non-finite embeddings", "its text encodings are all zeros, or not finite");
    record.text_encodings = *std::move(row);
  }
  return record;
}

absl::StatusOr<std::optional<Record>> ShardReader::Next() {
  for (;;) {
    ASSIGN_OR_RETURN(std::optional<Group> group, NextGroup(true));
    if (!group) return std::nullopt;
    if (!group->wanted) continue;
    ASSIGN_OR_RETURN(std::optional<Record> record, Join(*std::move(group)));
    if (record) return record;
  }
}

}  // namespace dalle2
