#include "dalle2/data/tar/tar_samples.h"

#include <cmath>
#include <set>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/metadata_files.h"
#include "dalle2/io/formats/inflate.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/transport/waiting.h"

namespace dalle2 {
namespace {

constexpr int64_t kLargestEmbedding = 1 << 20;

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

// Passes a stream on, and gives its digest at the end unless a part was skipped.
class DigestingStream : public Stream {
 public:
  DigestingStream(std::unique_ptr<Stream> stream, std::function<void(uint64_t)> take_digest)
      : stream_(std::move(stream)), take_digest_(std::move(take_digest)) {}

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    ASSIGN_OR_RETURN(const int64_t count, stream_->Read(out));
    if (is_whole_) digester_.Add({out.data(), static_cast<size_t>(count)});
    if (is_whole_ && count == 0) take_digest_(digester_.digest());
    return count;
  }

  int64_t Skip(int64_t bytes) override {
    const int64_t skipped = stream_->Skip(bytes);
    is_whole_ = is_whole_ && skipped == 0;
    return skipped;
  }

 private:
  std::unique_ptr<Stream> stream_;
  std::function<void(uint64_t)> take_digest_;
  Digester digester_;
  bool is_whole_ = true;
};

class TarSamples : public ShardReader {
 public:
  TarSamples(const TarFiles& files, const ReadPlan& plan, const DataContext& context, TarRequest request)
      : files_(files),
        name_(files.tar.url.Shown()),
        plan_(plan),
        context_(context),
        config_(context.config),
        request_(std::move(request)) {}

  absl::Status Start() {
    for (const Url& file : {files_.image_embeddings, files_.text_embeddings})
      RETURN_IF_ERROR(context_.storage.AddToCache(file));
    ASSIGN_OR_RETURN(embeddings_, TarEmbeddings::Open(files_, plan_, context_.storage));
    ASSIGN_OR_RETURN(const std::optional<int64_t> size, context_.storage.Size(files_.tar.url));
    size_is_known_ = files_.tar.url.is_local() || size.value_or(0) > 0;
    return OpenAt(request_.position);
  }

  absl::StatusOr<std::optional<Record>> Next() override {
    for (;;) {
      const int64_t position = position_;
      absl::StatusOr<std::optional<Group>> group = NextGroup(true);
      if (absl::IsAborted(group.status())) {
        RETURN_IF_ERROR(OpenAt(position));
        continue;
      }
      RETURN_IF_ERROR(group.status());
      if (!group->has_value()) return std::nullopt;
      if (!(*group)->wanted) continue;
      if (ReadsMetadata()) (*group)->metadata = MetadataOf(**group);
      if (Filters() && !PassesFilter(**group)) continue;
      context_.skipped.CountRead();
      ASSIGN_OR_RETURN(std::optional<Record> record, Join(**std::move(group)));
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
    bool key_came_before = false;
    std::set<std::string> extensions;
    std::string fault;  // Why a member that is needed was not read.
    std::string_view fault_kind;
    Member picture;
    Member caption;
    Member json;
    Member embedding;
    SampleMetadata metadata;
  };

  absl::Status OpenAt(int64_t position) {
    const auto attempt = [&]() -> absl::Status {
      position_ = members_ = 0;
      keys_.clear();
      ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, context_.storage.Open(files_.tar.url));
      absl::StatusOr<std::unique_ptr<TarReader>> tar =
          TarReader::Open(std::make_unique<DigestingStream>(std::move(stream), request_.take_digest));
      if (!tar.ok()) return EndIfDamaged(tar.status());
      tar_ = *std::move(tar);
      RETURN_IF_ERROR(Advance());
      while (position_ < position && tar_ != nullptr) RETURN_IF_ERROR(NextGroup(false).status());
      return absl::OkStatus();
    };
    for (int failures = 0;; ++failures) {
      absl::Status status = attempt();
      if (!absl::IsAborted(status)) return status;
      if (failures > config_.remote().retries())
        return absl::UnavailableError(absl::StrCat("cannot read ", name_, ": ", status.message()));
      RETURN_IF_ERROR(Pause(context_.storage.options().request, std::min(std::ldexp(0.25, failures), 30.0)));
    }
  }

  // A command such as `curl URL || true` ends well even if the network has failed. So where no size vouches for the
  // bytes, damage counts only if it comes twice at one place. Until then this gives absl::AbortedError.
  absl::Status DoubtDamage(const absl::Status& damage) {
    if (size_is_known_) return absl::OkStatus();
    context_.storage.RemoveFromCache(files_.tar.url);
    if (members_ == 0 && config_.order_version() > 1 && !config_.skip_missing_shards()) {
      return absl::AbortedError(absl::StrCat("it gave no tar (", damage.message(),
                                             "). If that shard does not exist, set data.skip_missing_shards=true."));
    }
    return std::exchange(last_damage_, members_) == members_
               ? absl::OkStatus()
               : absl::AbortedError("it breaks off at another place each time.");
  }

  absl::Status EndIfDamaged(const absl::Status& status) {
    if (!absl::IsDataLoss(status)) return status;
    RETURN_IF_ERROR(DoubtDamage(status));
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
      ++members_;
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

  bool Filters() const { return request_.filtered && !context_.filter.empty(); }
  bool ReadsMetadata() const { return plan_.metadata || Filters(); }
  bool ReadsSize() const { return request_.filtered && (plan_.metadata || context_.filter.needs_size()); }
  std::string NameOf(const Group& group) const { return absl::StrCat(group.key, " in ", name_); }

  SampleMetadata MetadataOf(const Group& group) const {
    SampleMetadata metadata;
    if (group.json) AddJsonFile(*group.json, NameOf(group), context_, metadata);
    if (group.picture && ReadsSize()) metadata.ReadSize(*group.picture);
    return metadata;
  }

  bool PassesFilter(const Group& group) const {
    // The damage may have taken the .json that it would fail by.
    if (damaged_ && !group.json && context_.filter.needs_fields()) return false;
    for (const FilterTest& test : context_.filter.tests()) {
      const std::optional<std::string_view> value = group.metadata.Find(test.name);
      if (test.kind != FilterTest::Kind::kField || !value || ParseNumber(*value)) continue;
      context_.skipped.Remark("values that are no numbers", absl::StrCat(NameOf(group), " has '", *value, "' as its ",
                                                                         test.name, ", which counts as missing"));
    }
    return context_.filter.PassesFields(group.metadata) &&
           context_.PassesSize(group.metadata, [&] { return NameOf(group); });
  }

  // Where the current member goes, and the most bytes that it may have.
  std::pair<Member*, int64_t> SlotOf(Group& group) const {
    const auto is = [this](const std::string& chosen, bool usual) {
      return chosen.empty() ? usual : absl::EqualsIgnoreCase(extension_, absl::StripPrefix(chosen, "."));
    };
    const std::string_view plain =
        config_.order_version() == 1 ? std::string_view(extension_) : absl::StripSuffix(extension_, ".gz");
    if ((plan_.reads_pictures() || ReadsSize()) && is(config_.picture_extension(), context_.ReadsAsImage(plain)))
      return {&group.picture, kLargestPicture};
    if (plain == "npy" && TakesOwnEmbeddings()) return {&group.embedding, kLargestEmbedding};
    if (plain == "json" && (plan_.reads_captions() || ReadsMetadata())) return {&group.json, kLargestJsonFile};
    if (!plan_.reads_captions()) return {};
    const bool usual = !config_.captions().has_column() && (plain == "txt" || plain == "caption" || plain == "text");
    return {is(config_.captions().extension(), usual) ? &group.caption : nullptr, kLongestCaption};
  }

  absl::StatusOr<std::optional<Group>> NextGroup(bool read) {
    if (tar_ == nullptr) return std::nullopt;
    Group group = {.key = key_, .wanted = read && request_.wanted(key_)};
    group.key_came_before = !keys_.insert(Hash(0, key_)).second;
    ++position_;
    // Were index_width too small, two keys would get one row. The digits before the row's then differ within a shard.
    if (const std::string_view row = RowDigits(key_, config_.index_width()); !row.empty()) {
      const std::string_view stem = RowDigits(std::string_view(key_).substr(0, key_.size() - row.size()), key_.size());
      if (!key_stem_) key_stem_ = stem;
      group.keeps_numbering = stem == *key_stem_;
    }
    // An extension that comes again starts another sample with the same key.
    while (tar_ != nullptr && key_ == group.key && group.extensions.insert(extension_).second) {
      const auto [slot, most] = SlotOf(group);
      const bool reads = group.wanted && slot != nullptr && !slot->has_value();
      if (reads && tar_->size() > most && slot != &group.json) {
        group.fault = absl::StrCat("its .", extension_, " has over ", FormatBytes(most));
        group.fault_kind = "oversized files";
      }
      if (reads && tar_->size() <= most) {
        absl::StatusOr<std::string> contents = tar_->Read(most);
        RETURN_IF_ERROR(EndIfDamaged(contents.status()));
        if (!contents.ok()) return std::nullopt;
        if (extension_.ends_with(".gz")) contents = Inflate(*contents, most);
        if (contents.ok()) {
          *slot = *std::move(contents);
        } else {
          group.fault = absl::StrCat("its .", extension_, ": ", contents.status().message());
          group.fault_kind = "unreadable files";
        }
      }
      RETURN_IF_ERROR(Advance());
    }
    return group;
  }

  // A file that has a row for each key has zeros where a key is missing.
  absl::Status CheckRowsFollowKeys(NpyRows& rows, const Url& file, const Record& record, int64_t row) const {
    if (files_.rows_are_ours || config_.trust_embeddings()) return absl::OkStatus();
    for (int64_t i = 0; i < rows.whole_rows(); ++i) {
      ASSIGN_OR_RETURN(const std::vector<float> values, rows.ReadBuffered(i));
      if (std::ranges::count(values, 0.0F) == std::ssize(values)) return absl::OkStatus();
    }
    return BadInput(file, " has ", rows.shape()[0], " rows, and ", record.name, " needs row ", row,
                    ". It seems to have a row for each image and not for each key, so images would get other images' "
                    "embeddings. Write it with `dalle2 embed --layout=ordered`, or set data.trust_embeddings=true if "
                    "each row is at its key's place.");
  }

  // Returns whether the sample has a row.
  absl::StatusOr<bool> ReadRow(const Group& group, const Record& record, std::optional<NpyRows>& rows, const Url& file,
                               std::vector<float>& out) const {
    if (file.empty()) return true;
    const std::optional<int64_t> row = RowOfKey(group.key, config_.index_width());
    if (!row) {
      context_.Skip(record, "keys with no row", "its key does not end in the digits of its row");
    } else if (!group.keeps_numbering) {
      context_.Skip(record, "keys with no row",
                    absl::StrCat("the shard's keys differ before their last ", config_.index_width(),
                                 " digits, so those are not the row. Set data.index_width"));
    } else if (!rows || *row >= rows->whole_rows()) {
      // The keys have gaps, as after failed downloads, and the file is too short to have them too.
      if (rows && *row >= rows->shape()[0] && *row >= position_)
        RETURN_IF_ERROR(CheckRowsFollowKeys(*rows, file, record, *row));
      context_.Skip(record, "missing embeddings", absl::StrCat(file, " ends before row ", *row));
    } else {
      ASSIGN_OR_RETURN(out, rows->ReadBuffered(*row));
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

  absl::StatusOr<std::optional<Record>> Join(Group group) {
    Record record = {.key = group.key, .name = NameOf(group)};
    if (plan_.metadata) record.metadata = std::move(group.metadata);
    if (!group.fault.empty()) return context_.Skip(record, group.fault_kind, group.fault);
    const bool lacks_caption = plan_.reads_captions() && !group.caption && !group.json;
    if (group.key_came_before && (lacks_caption || (plan_.reads_pictures() && !group.picture))) {
      context_.skipped.Remark("samples whose members are apart",
                              absl::StrCat("the members of ", record.name,
                                           " do not follow one another, so they are not paired. Pack the tar in sorted "
                                           "order, as with `tar --sort=name`"));
    }
    if (plan_.reads_pictures()) {
      if (!group.picture) {
        return context_.Skip(
            record, "samples with no picture",
            absl::StrCat("it has only .", absl::StrJoin(group.extensions, " and ."),
                         " at this place in the tar. data.picture_extension can name the image's member"));
      }
      if (const absl::Status is_image = context_.CheckIsImage(*group.picture); !is_image.ok())
        return context_.Skip(record, "unreadable pictures", is_image.message());
      record.picture = *std::move(group.picture);
    }
    if (group.caption) {
      record.caption = DecodeCaptions(*group.caption, record.name, context_);
    } else if (group.json && plan_.reads_captions()) {
      record.caption = CaptionInJsonFile(*group.json, record.name, context_);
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
      ASSIGN_OR_RETURN(has_image, files_.keyed->Join(record, files_.tar.split_id));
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
  const TarRequest request_;
  TarEmbeddings embeddings_;
  std::unique_ptr<TarReader> tar_;  // Null at the end.
  bool damaged_ = false;
  std::string key_;  // Of the member that the tar stands at.
  std::string extension_;
  std::optional<std::string> key_stem_;  // What comes before the row's digits in the first key.
  absl::flat_hash_set<uint64_t> keys_;   // Hashes of those so far.
  int64_t position_ = 0;
  int64_t members_ = 0;
  bool size_is_known_ = true;
  int64_t last_damage_ = -1;  // As `members_` counts.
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
                                                     const DataContext& context, TarRequest request) {
  auto reader = std::make_unique<TarSamples>(files, plan, context, std::move(request));
  RETURN_IF_ERROR(reader->Start());
  return reader;
}

}  // namespace dalle2
