#include "dalle2/data/tar/tar_samples.h"

#include <set>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/file_names.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

constexpr int64_t kLargestSideFile = 1 << 20;  // An embedding or JSON.

std::string_view RowDigits(std::string_view key, size_t width) {
  const std::string_view digits = key.substr(key.find_last_not_of("0123456789") + 1);
  return digits.substr(digits.size() - std::min(digits.size(), width));
}

absl::StatusOr<std::optional<NpyRows>> OpenRows(const Url& url, const Storage& storage,
                                                const std::vector<int64_t>& row_shape, std::string_view rule) {
  if (url.empty()) return std::nullopt;
  absl::StatusOr<NpyRows> rows = NpyRows::Open(url, storage);
  if (absl::IsDataLoss(rows.status())) return std::nullopt;
  RETURN_IF_ERROR(rows.status());
  if (!std::ranges::equal(std::span(rows->shape()).subspan(1), row_shape)) {
    return BadInput(url, " has shape ", FormatShape(rows->shape()), ", and each row must be ", FormatShape(row_shape),
                    ". ", rule);
  }
  return *std::move(rows);
}

class TarSamples : public ShardReader {
 public:
  TarSamples(const TarFiles& files, const ReadPlan& plan, const DataContext& context,
             std::function<bool(std::string_view)> wanted)
      : files_(files),
        name_(files.tar.Shown()),
        plan_(plan),
        context_(context),
        config_(context.config),
        wanted_(std::move(wanted)) {}

  absl::Status Start(int64_t position) {
    ASSIGN_OR_RETURN(embeddings_, TarEmbeddings::Open(files_, plan_, context_.storage));
    if (embeddings_.image) RETURN_IF_ERROR(embeddings_.image->Fetch());
    if (embeddings_.text) RETURN_IF_ERROR(embeddings_.text->Fetch());
    ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, context_.storage.Open(files_.tar));
    absl::StatusOr<std::unique_ptr<TarReader>> tar = TarReader::Open(std::move(stream));
    if (!tar.ok()) return EndIfDamaged(tar.status());
    tar_ = *std::move(tar);
    RETURN_IF_ERROR(Advance());
    while (position_ < position && tar_ != nullptr) RETURN_IF_ERROR(NextGroup(false).status());
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Record>> Next() override {
    for (;;) {
      ASSIGN_OR_RETURN(std::optional<Group> group, NextGroup(true));
      if (!group) return std::nullopt;
      if (!group->wanted) continue;
      context_.skipped.CountRead();
      ASSIGN_OR_RETURN(std::optional<Record> record, Join(*std::move(group)));
      if (record) return record;
    }
  }

  int64_t position() const override { return position_; }

 private:
  using Member = std::optional<std::string>;

  // The members that share a key.
  struct Group {
    std::string key;
    bool wanted = false;
    bool keeps_numbering = true;
    std::string oversized;  // The extension of a member that was not read for its size.
    Member picture;
    Member caption;
    Member json;
    Member embedding;
  };

  absl::Status EndIfDamaged(const absl::Status& status) {
    if (!absl::IsDataLoss(status)) return status;
    context_.skipped.Note("damaged shards", absl::StrCat("the rest of ", name_, ": ", status.message()));
    tar_ = nullptr;
    damaged_ = true;
    return absl::OkStatus();
  }

  // Moves to the next member that is part of a sample. Its key ends at the first dot of its file name.
  absl::Status Advance() {
    for (;;) {
      const absl::StatusOr<std::optional<std::string>> member = tar_->Next();
      if (!member.ok()) return EndIfDamaged(member.status());
      if (!member->has_value()) {
        tar_ = nullptr;
        return absl::OkStatus();
      }
      const std::string& name = **member;
      const size_t base = name.rfind('/') + 1;
      const size_t dot = name.find('.', base);
      if (dot == std::string::npos || dot == base || absl::StrContains(name, "__MACOSX/")) continue;
      key_ = name.substr(0, dot);
      extension_ = absl::AsciiStrToLower(name.substr(dot + 1));
      return absl::OkStatus();
    }
  }

  bool TakesOwnEmbeddings() const {
    return plan_.image_embed_dim != 0 && files_.image_embeddings.empty() && files_.keyed == nullptr;
  }

  // Where the current member goes, and the most bytes that it may have.
  std::pair<Member*, int64_t> SlotOf(Group& group) const {
    const auto is = [this](const std::string& chosen, bool usual) {
      return chosen.empty() ? usual : absl::EqualsIgnoreCase(extension_, absl::StripPrefix(chosen, "."));
    };
    if (plan_.reads_pictures() && is(config_.picture_extension(), IsPictureExtension(extension_)))
      return {&group.picture, kLargestPicture};
    if (extension_ == "npy" && TakesOwnEmbeddings()) return {&group.embedding, kLargestSideFile};
    if (!plan_.reads_captions()) return {};
    if (extension_ == "json") return {&group.json, kLargestSideFile};
    const bool usual =
        !config_.captions().has_column() && (extension_ == "txt" || extension_ == "caption" || extension_ == "text");
    return {is(config_.captions().extension(), usual) ? &group.caption : nullptr, kLongestCaption};
  }

  absl::StatusOr<std::optional<Group>> NextGroup(bool read) {
    if (tar_ == nullptr) return std::nullopt;
    Group group = {.key = key_, .wanted = read && wanted_(key_)};
    ++position_;
    // Were index_width too small, two keys would get one row. The digits before the row's then differ within a shard.
    if (const std::string_view row = RowDigits(key_, config_.index_width()); !row.empty()) {
      const std::string_view stem = RowDigits(std::string_view(key_).substr(0, key_.size() - row.size()), key_.size());
      if (!key_stem_) key_stem_ = stem;
      group.keeps_numbering = stem == *key_stem_;
    }
    // An extension that comes again starts another sample with the same key.
    std::set<std::string> extensions;
    while (tar_ != nullptr && key_ == group.key && extensions.insert(extension_).second) {
      const auto [slot, most] = SlotOf(group);
      const bool reads = group.wanted && slot != nullptr && !slot->has_value();
      if (reads && tar_->size() > most && slot != &group.json)
        group.oversized = absl::StrCat(extension_, " has over ", FormatBytes(most));
      if (reads && tar_->size() <= most) {
        absl::StatusOr<std::string> contents = tar_->Read(most);
        RETURN_IF_ERROR(EndIfDamaged(contents.status()));
        if (!contents.ok()) return std::nullopt;
        *slot = *std::move(contents);
      }
      RETURN_IF_ERROR(Advance());
    }
    return group;
  }

  // Returns whether the sample has a row.
  absl::StatusOr<bool> ReadRow(const Group& group, const Record& record, const std::optional<NpyRows>& rows,
                               const Url& file, std::vector<float>& out) const {
    if (file.empty()) return true;
    const std::optional<int64_t> row = RowOfKey(group.key, config_.index_width());
    if (!row) {
      context_.Skip(record, "keys with no row", "its key does not end in the digits of its row");
    } else if (!group.keeps_numbering) {
      context_.Skip(record, "keys with no row",
                    absl::StrCat("the shard's keys differ before their last ", config_.index_width(),
                                 " digits, so those are not the row. Set data.index_width"));
    } else if (!rows || *row >= rows->whole_rows()) {
      context_.Skip(record, "missing embeddings", absl::StrCat(file, " ends before row ", *row));
    } else {
      ASSIGN_OR_RETURN(out, rows->Read(*row));
    }
    return !out.empty();
  }

  absl::StatusOr<std::vector<float>> OwnEmbedding(const Member& member) const {
    if (!member) return BadInput("it has no .npy, and neither data.image_embeddings_url nor encoder.clip gives one");
    absl::StatusOr<NpyArray> array = DecodeNpy(*member);
    RETURN_IF_ERROR(At("its .npy", array.status()));
    if (plan_.image_embed_dim == SampleSpec::kAsStored || std::ssize(array->values) == plan_.image_embed_dim)
      return std::move(array->values);
    return BadInput("its .npy has shape ", FormatShape(array->shape), ", and the model's image_embed_dim is ",
                    plan_.image_embed_dim);
  }

  absl::StatusOr<std::optional<Record>> Join(Group group) const {
    Record record = {.key = group.key, .name = absl::StrCat(group.key, " in ", name_)};
    if (!group.oversized.empty()) return context_.Skip(record, "oversized files", "its ." + group.oversized);
    if (plan_.reads_pictures()) {
      if (!group.picture)
        return context_.Skip(record, "samples with no picture",
                             "it has no .jpg, .png, .webp or .bmp, or no data.picture_extension");
      if (!LooksLikeImage(*group.picture))
        return context_.Skip(record, "unreadable pictures", DecodeImage(*group.picture).status().message());
      record.picture = *std::move(group.picture);
    }
    if (group.caption) {
      record.caption = DecodeCaptions(*group.caption, record.name, context_);
    } else if (group.json) {
      record.caption = CaptionIn(ParseShallowJson(*group.json).value_or(nullptr), config_.captions());
      record.caption_per_line = true;
    }
    // The damage may have taken its caption.
    if (damaged_ && plan_.reads_captions() && !record.caption) return std::nullopt;

    if (TakesOwnEmbeddings() && (group.embedding || plan_.image_embed_dim > 0)) {
      absl::StatusOr<std::vector<float>> own = OwnEmbedding(group.embedding);
      if (!own.ok())
        return context_.Skip(record, group.embedding ? "unreadable embeddings" : "missing embeddings",
                             own.status().message());
      record.image_embed = *std::move(own);
    }
    bool has_image = false;
    if (files_.keyed != nullptr) {
      ASSIGN_OR_RETURN(has_image, files_.keyed->Join(record));
    } else {
      auto& image = record.image_embed;
      ASSIGN_OR_RETURN(has_image, ReadRow(group, record, embeddings_.image, files_.image_embeddings, image));
    }
    if (!has_image) return std::nullopt;
    auto& text = plan_.text_embed_dim > 0 ? record.text_embed : record.text_encodings;
    ASSIGN_OR_RETURN(const bool has_text, ReadRow(group, record, embeddings_.text, files_.text_embeddings, text));
    if (!has_text) return std::nullopt;
    return context_.IfUsable(std::move(record), plan_);
  }

  const TarFiles& files_;
  const std::string name_;
  const ReadPlan plan_;
  const DataContext& context_;
  const DataConfig& config_;
  const std::function<bool(std::string_view)> wanted_;
  TarEmbeddings embeddings_;
  std::unique_ptr<TarReader> tar_;  // Null at the end.
  bool damaged_ = false;
  std::string key_;  // Of the member that the tar stands at.
  std::string extension_;
  std::optional<std::string> key_stem_;  // What comes before the row's digits in the first key.
  int64_t position_ = 0;
};

}  // namespace

absl::StatusOr<TarEmbeddings> TarEmbeddings::Open(const TarFiles& files, const ReadPlan& plan, const Storage& storage) {
  TarEmbeddings rows;
  constexpr std::string_view kRule =
      "Set decoder.unet.image_embed_dim, or prior.net.dim, to the length of the embeddings. A VAE's tokens must be "
      "made at this data.image_size.";
  ASSIGN_OR_RETURN(rows.image, OpenRows(files.image_embeddings, storage, {plan.image_embed_dim}, kRule));
  if (plan.text_embed_dim > 0) {
    ASSIGN_OR_RETURN(rows.text, OpenRows(files.text_embeddings, storage, {plan.text_embed_dim}, kRule));
    return rows;
  }
  constexpr std::string_view kEncodingsRule =
      "All files must be [rows, tokens, the U-Net's text_embed_dim], with the same tokens.";
  const std::vector<int64_t> shape = {plan.text_tokens, plan.text_encoding_dim};
  ASSIGN_OR_RETURN(rows.text, OpenRows(files.text_embeddings, storage, shape, kEncodingsRule));
  return rows;
}

std::optional<int64_t> RowOfKey(std::string_view key, int width) {
  int64_t row = 0;
  return absl::SimpleAtoi(RowDigits(key, width), &row) ? std::optional(row) : std::nullopt;
}

absl::StatusOr<std::unique_ptr<ShardReader>> ReadTar(const TarFiles& files, const ReadPlan& plan,
                                                     const DataContext& context,
                                                     std::function<bool(std::string_view key)> wanted,
                                                     int64_t position) {
  auto reader = std::make_unique<TarSamples>(files, plan, context, std::move(wanted));
  RETURN_IF_ERROR(reader->Start(position));
  return reader;
}

}  // namespace dalle2
