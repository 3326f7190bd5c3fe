#include "dalle2/data/rows/row_reader.h"

#include "dalle2/base/status.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/metadata_files.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"

namespace dalle2 {
namespace {

constexpr int64_t kBlockRows = 1024;  // Of one read.

class RowReader : public ShardReader {
 public:
  RowReader(const RowFiles& files, const Shard& shard, int64_t position, const ReadPlan& plan,
            const DataContext& context)
      : files_(files),
        plan_(plan),
        context_(context),
        split_(shard.split),
        end_(shard.end),
        row_(files.splits.After(split_, position, shard.begin, end_)),
        position_(position),
        block_end_(row_) {}

  // Also checks that the files go together.
  absl::Status Start() {
    RETURN_IF_ERROR(OpenRows(files_.image, plan_.image_embed_dim, image_));
    if (!files_.text.empty()) RETURN_IF_ERROR(OpenRows(files_.text, plan_.text_embed_dim, text_));
    if (files_.metadata.empty() || (!plan_.reads_captions() && !plan_.metadata)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const ParquetFile metadata, ParquetFile::Open(files_.metadata, context_.storage));
    ASSIGN_OR_RETURN(caption_column_, FindCaptionColumn(metadata, /*needed=*/plan_.always_tokens, context_));
    if (caption_column_) captions_.emplace(metadata, *caption_column_);
    if (plan_.metadata) fields_ = ParquetFields::All(metadata, context_.config.captions());
    return CheckSameRows(files_, files_.metadata, metadata.rows());
  }

  absl::StatusOr<std::optional<Record>> Next() override {
    while (row_ < end_) {
      if (!files_.splits.Has(split_, row_)) {
        ++row_;
        continue;
      }
      if (row_ >= block_end_) RETURN_IF_ERROR(ReadBlock());
      const int64_t index = row_ - block_begin_;
      Record record = {.key = absl::StrCat(row_), .name = absl::StrCat("row ", row_, " of ", files_.image)};
      if (captions_) {
        ASSIGN_OR_RETURN(const std::vector<std::string> cell, captions_->Read(row_));
        record.caption = CaptionInCell(cell, *caption_column_, record.name, context_);
        record.caption_per_line = true;
      }
      if (fields_) {
        ASSIGN_OR_RETURN(record.metadata, fields_->Read(row_));
        record.metadata.TakeSizeFromFields();
      }
      ++row_;
      ++position_;
      context_.skipped.CountRead();
      if (!CopyRow(block_image_, index, plan_.image_embed_dim, record.image_embed) ||
          !CopyRow(block_text_, index, plan_.text_embed_dim, record.text_embed)) {
        context_.Skip(record, "missing embeddings", "that file, or the one of its text, is cut short");
      } else if (std::optional<Record> usable = context_.IfUsable(std::move(record), plan_)) {
        return usable;
      }
    }
    return std::nullopt;
  }

  int64_t position() const override { return position_; }

 private:
  static bool CopyRow(const std::vector<float>& block, int64_t index, int64_t length, std::vector<float>& out) {
    if ((index + 1) * length > std::ssize(block)) return false;
    out.assign(block.begin() + index * length, block.begin() + (index + 1) * length);
    return true;
  }

  absl::Status OpenRows(const Url& url, int64_t length, std::optional<NpyRows>& rows) const {
    ASSIGN_OR_RETURN(rows, NpyRows::Open(url, context_.storage));
    if (rows->shape().size() == 2 && rows->shape()[1] == length) return CheckSameRows(files_, url, rows->shape()[0]);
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

    return absl::OkStatus();
  }

  const RowFiles& files_;
  const ReadPlan& plan_;
  const DataContext& context_;
  const Split split_;
  const int64_t end_;
  int64_t row_;
  int64_t position_;
  std::optional<NpyRows> image_;
  std::optional<NpyRows> text_;
  std::optional<ParquetFile::Column> caption_column_;
  std::optional<ParquetColumn> captions_;
  std::optional<ParquetFields> fields_;

  int64_t block_begin_ = 0;
  int64_t block_end_;
  std::vector<float> block_image_;
  std::vector<float> block_text_;
};

}  // namespace

absl::Status CheckSameRows(const RowFiles& files, const Url& url, int64_t rows) {
  if (rows == files.rows) return absl::OkStatus();
  return BadInput(url, " has ", rows, " rows, and ", files.image, " has ", files.rows,
                  ". They must match: write them again.");
}

absl::StatusOr<std::unique_ptr<ShardReader>> ReadRows(const RowFiles& files, const Shard& shard, int64_t position,
                                                      const ReadPlan& plan, const DataContext& context) {
  auto reader = std::make_unique<RowReader>(files, shard, position, plan, context);
  RETURN_IF_ERROR(reader->Start());
  return reader;
}

}  // namespace dalle2
