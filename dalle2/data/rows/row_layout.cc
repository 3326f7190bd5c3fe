#include "dalle2/data/rows/row_layout.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr int64_t kBlockRows = 1024;  // Of one read.

struct RowFiles {
  int64_t number = 0;
  Url image;
  Url text;  // These two are empty if they are not needed.
  Url metadata;
  int64_t rows = 0;
};

class RowReader : public ShardReader {
 public:
  RowReader(const RowFiles& files, const Shard& shard, int64_t position, const ReadPlan& plan,
            const DataContext& context)
      : files_(files),
        plan_(plan),
        context_(context),
        begin_(shard.begin),
        end_(shard.end),
        row_(begin_ + position),
        block_end_(row_) {}

  // Also checks that the files go together.
  absl::Status Start() {
    RETURN_IF_ERROR(OpenRows(files_.image, plan_.image_embed_dim, image_));
    if (!files_.text.empty()) RETURN_IF_ERROR(OpenRows(files_.text, plan_.text_embed_dim, text_));
    if (files_.metadata.empty()) return absl::OkStatus();
    const std::vector<std::string> columns = CaptionColumns(context_.config.captions());
    ASSIGN_OR_RETURN(captions_, ParquetText::Open(files_.metadata, context_.storage, columns));
    if (!captions_->has_column() && plan_.always_tokens) {
      return BadInput(files_.metadata, " has no column of text named ", absl::StrJoin(columns, " or "),
                      ". Set data.captions.column.");
    }
    return SameRows(files_.metadata, captions_->rows());
  }

  absl::StatusOr<std::optional<Record>> Next() override {
    while (row_ < end_) {
      if (row_ == block_end_) RETURN_IF_ERROR(ReadBlock());
      const int64_t index = row_ - block_begin_;
      Record record = {.key = absl::StrCat(row_), .name = absl::StrCat("row ", row_, " of ", files_.image)};
      ++row_;
      context_.skipped.CountRead();
      if (!block_captions_.empty())
        record.caption = DecodeParquetCaption(block_captions_[index], record.name, context_);
      if (!CopyRow(block_image_, index, plan_.image_embed_dim, record.image_embed) ||
          !CopyRow(block_text_, index, plan_.text_embed_dim, record.text_embed)) {
        context_.Skip(record, "missing embeddings", "that file, or the one of its text, is cut short");
      } else if (std::optional<Record> usable = context_.IfUsable(std::move(record), plan_)) {
        return usable;
      }
    }
    return std::nullopt;
  }

  int64_t position() const override { return row_ - begin_; }

 private:
  static bool CopyRow(const std::vector<float>& block, int64_t index, int64_t length, std::vector<float>& out) {
    if ((index + 1) * length > std::ssize(block)) return false;
    out.assign(block.begin() + index * length, block.begin() + (index + 1) * length);
    return true;
  }

  absl::Status SameRows(const Url& url, int64_t rows) const {
    if (rows == files_.rows) return absl::OkStatus();
    return BadInput(url, " has ", rows, " rows, and ", files_.image, " has ", files_.rows,
                    ". They must match: write them again.");
  }

  absl::Status OpenRows(const Url& url, int64_t length, std::optional<NpyRows>& rows) const {
    ASSIGN_OR_RETURN(rows, NpyRows::Open(url, context_.storage));
    if (rows->shape().size() == 2 && rows->shape()[1] == length) return SameRows(url, rows->shape()[0]);
    return BadInput(url, " has shape ", FormatShape(rows->shape()), ", and each row must be (", length,
                    ",). Set prior.net.dim to the length of the embeddings.");
  }

  absl::Status ReadBlock() {
    block_begin_ = row_;
    block_end_ = std::min(row_ + kBlockRows, end_);
    for (const auto& [rows, block] : {std::pair{&image_, &block_image_}, {&text_, &block_text_}}) {
      const int64_t count = rows->has_value() ? std::min(block_end_, (*rows)->whole_rows()) - row_ : 0;
      ASSIGN_OR_RETURN(*block, count > 0 ? (*rows)->Read(row_, count) : std::vector<float>());
    }
    if (captions_ && captions_->has_column()) {
      ASSIGN_OR_RETURN(block_captions_, captions_->Read(row_, block_end_ - row_));
    }
    return absl::OkStatus();
  }

  const RowFiles& files_;
  const ReadPlan& plan_;
  const DataContext& context_;
  const int64_t begin_;
  const int64_t end_;
  int64_t row_;
  std::optional<NpyRows> image_;
  std::optional<NpyRows> text_;
  std::optional<ParquetText> captions_;

  int64_t block_begin_ = 0;
  int64_t block_end_;
  std::vector<float> block_image_;
  std::vector<float> block_text_;
  std::vector<std::string> block_captions_;
};

class RowLayout : public Layout {
 public:
  RowLayout(std::vector<RowFiles> files, const ReadPlan& plan, std::vector<FrozenModel> frozen,
            const DataContext& context)
      : files_(std::move(files)), plan_(plan), frozen_(std::move(frozen)), context_(context) {
    for (const RowFiles& file : files_) rows_ += file.rows;
    if (context.config.has_max_rows()) rows_ = std::min(rows_, context.config.max_rows());
  }

  std::string Describe() const override { return absl::StrCat(WithCommas(rows_), " rows of embeddings"); }
  const ReadPlan& read_plan() const override { return plan_; }
  std::vector<FrozenModel> Frozen() const override { return frozen_; }

  absl::Status Check() const override {
    return ForEachInParallel(std::ssize(files_), kWaitingThreads,
                             [this](int64_t i) { return RowReader(files_[i], {}, 0, plan_, context_).Start(); });
  }

  std::vector<Shard> Shards(Split split) const override {
    const auto [begin, end] = Range(split);
    // Enough for the most lanes, and of equal length within a file.
    const int64_t most = std::clamp<int64_t>((end - begin) / 256, 64, 1 << 17);
    std::vector<Shard> shards;
    for (int64_t i = 0, before = 0; i < std::ssize(files_); before += files_[i++].rows) {
      const int64_t first = std::max<int64_t>(begin - before, 0);
      const int64_t rows = std::min(end - before, files_[i].rows) - first;
      for (int64_t part = 0, parts = (rows + most - 1) / most; part < parts; ++part) {
        Shard& shard = shards.emplace_back(Shard{.name = files_[i].image.name(),
                                                 .split = split,
                                                 .file = i,
                                                 .begin = first + rows * part / parts,
                                                 .end = first + rows * (part + 1) / parts});
        shard.id = Hash(Hash(files_[i].number, shard.begin), shard.end);
      }
    }
    return shards;
  }

  std::optional<int64_t> Size(Split split) const override { return Range(split).second - Range(split).first; }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> /*order*/) const override {
    auto reader = std::make_unique<RowReader>(files_[shard.file], shard, position, plan_, context_);
    RETURN_IF_ERROR(reader->Start());
    return reader;
  }

 private:
  // Training takes the first rows and testing the last, as in DALLE2-pytorch.
  std::pair<int64_t, int64_t> Range(Split split) const {
    const DataConfig::Splits& splits = context_.config.splits();
    const int64_t val = std::llround(splits.train() * static_cast<double>(rows_));
    const int64_t test = std::max<int64_t>(rows_ - std::llround(splits.test() * static_cast<double>(rows_)), val);
    if (split == Split::kVal) return {val, test};
    if (split == Split::kTest) return {test, rows_};
    return {0, split == Split::kTrain ? val : rows_};
  }

  const std::vector<RowFiles> files_;
  const ReadPlan plan_;
  const std::vector<FrozenModel> frozen_;
  const DataContext& context_;
  int64_t rows_ = 0;
};

// Pairs each file of image embeddings with the one of its number in `typed`, or else in root/USUAL. Returns whether
// there are any.
absl::StatusOr<bool> Attach(const std::string& typed, const Url& root, const std::string& usual, Url RowFiles::* field,
                            const Storage& storage, std::vector<RowFiles>& files) {
  ASSIGN_OR_RETURN(const Url folder, typed.empty() ? root / usual : Url::Parse(typed));
  const std::string_view extension = field == &RowFiles::text ? ".npy" : ".parquet";
  const absl::StatusOr<std::map<int64_t, Url>> found = NumberedFiles(folder, extension, usual + "_", false, storage);
  if (typed.empty() && (found.ok() ? found->empty() : absl::IsInvalidArgument(found.status()))) return false;
  RETURN_IF_ERROR(found.status());
  for (RowFiles& file : files) {
    if (!found->contains(file.number))
      return BadInput(folder, " has no ", extension, " file with the number of ", file.image,
                      ". Add it, or remove that one.");
    file.*field = found->at(file.number);
  }
  return true;
}

absl::StatusOr<std::vector<RowFiles>> ListImageFiles(const Url& url, const Storage& storage, ReadPlan& plan) {
  absl::StatusOr<std::map<int64_t, Url>> found = NumberedFiles(url / "img_emb", ".npy", "img_emb_", false, storage);
  if (!found.ok() || found->empty()) found = NumberedFiles(url, ".npy", "img_emb_", false, storage);
  RETURN_IF_ERROR(found.status());
  if (found->empty()) return BadInput(url, " holds no .npy file whose name ends in a number.");
  std::vector<RowFiles> files;
  for (const auto& [number, file] : *found) files.push_back({.number = number, .image = file});
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(files), kWaitingThreads, [&](int64_t i) -> absl::Status {
    ASSIGN_OR_RETURN(const NpyRows rows, NpyRows::Open(files[i].image, storage));
    files[i].rows = rows.shape()[0];
    if (i == 0 && plan.image_embed_dim == SampleSpec::kAsStored) plan.image_embed_dim = rows.shape().back();
    return absl::OkStatus();
  }));
  return files;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Layout>> OpenRowLayout(const DataConfig::Source& source, const SampleSpec& wanted,
                                                      const DataContext& context) {
  ReadPlan plan = {wanted};
  ASSIGN_OR_RETURN(const Url url, Url::Parse(source.url()));
  if (plan.image_embed_dim == SampleSpec::kAsStored) plan.channels = 0;
  if (plan.reads_pictures())
    return BadInput("data.url, ", url, ", holds embeddings and no images. Only a prior trains on that.");
  if (!source.image_embeddings_url().empty())
    return BadInput("data.url holds the image embeddings. Clear data.image_embeddings_url.");
  ASSIGN_OR_RETURN(std::vector<RowFiles> files, ListImageFiles(url, context.storage, plan));
  const Url root = files[0].image.parent().parent();

  bool has_text = false;
  if (plan.text_embed_dim > 0 && plan.text_encoding_dim == 0) {
    ASSIGN_OR_RETURN(has_text,
                     Attach(source.text_embeddings_url(), root, "text_emb", &RowFiles::text, context.storage, files));
  }
  if (!has_text) RETURN_IF_ERROR(plan.ComputeText());
  if (plan.reads_captions()) {
    ASSIGN_OR_RETURN(const bool has_captions,
                     Attach(source.metadata_url(), root, "metadata", &RowFiles::metadata, context.storage, files));
    if (!has_captions && plan.always_tokens)
      return BadInput("the model needs captions, and ", root / "metadata",
                      " holds no Parquet files. Set data.metadata_url.");
  }
  std::vector<FrozenModel> frozen;
  RETURN_IF_ERROR(AddMakersOf(files[0].image.parent().name() == "img_emb" ? root : url, context.storage, frozen));
  return std::make_unique<RowLayout>(std::move(files), plan, std::move(frozen), context);
}

}  // namespace dalle2
