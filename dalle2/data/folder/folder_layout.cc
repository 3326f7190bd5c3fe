#include "dalle2/data/folder/folder_layout.h"

#include <bit>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/rows/keyed_rows.h"
#include "dalle2/data/shuffle.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

using Picture = FolderScan::Picture;

class FolderLayout : public Layout {
 public:
  FolderLayout(Url root, FolderIndex index, std::shared_ptr<const KeyedRows> embeddings, const ReadPlan& plan,
               const DataContext& context)
      : root_(std::move(root)),
        index_(std::move(index)),
        embeddings_(std::move(embeddings)),
        plan_(plan),
        context_(context) {}

  std::string Describe() const override {
    return absl::StrCat("a folder of ", WithCommas(std::ssize(index_.pictures())), " pictures");
  }
  const ReadPlan& read_plan() const override { return plan_; }

  std::vector<FrozenModel> Frozen() const override {
    return embeddings_ == nullptr ? Layout::Frozen() : embeddings_->frozen();
  }

  absl::Status Check() const override {
    for (const uint64_t row : index_.unmatched())
      context_.skipped.Note("rows with no picture", absl::StrCat(index_.Text(row), ": there is no such picture"));
    for (const uint64_t warning : index_.undecodable()) context_.skipped.NoteUndecodable(index_.Text(warning));
    const auto captioned = [](const Picture& picture) { return picture.caption != FolderScan::kNone; };
    if (!plan_.always_tokens || plan_.optional_captions || std::ranges::any_of(index_.pictures(), captioned))
      return absl::OkStatus();
    return BadInput("the model needs captions, and ", root_,
                    " has none. Put a.txt beside a.jpg, or add a metadata.csv.");
  }

  std::vector<Shard> Shards(Split split) const override {
    const int64_t size = std::ssize(PicturesOf(split));
    // A power of two, as the lanes are, so that they finish an epoch together.
    const auto count = static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(size / 64, 1, 256)));
    std::vector<Shard> shards;
    for (int64_t i = 0; i < count && size > 0; ++i) {
      shards.push_back({.name = root_.Shown(),
                        .id = Hash(index_.fingerprint(), i),
                        .split = split,
                        .begin = size * i / count,
                        .end = size * (i + 1) / count});
    }
    return shards;
  }

  std::optional<int64_t> Size(Split split) const override { return PicturesOf(split).size(); }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> order) const override {
    return std::make_unique<Reader>(*this, shard, position, order);
  }

 private:
  class Reader : public ShardReader {
   public:
    Reader(const FolderLayout& layout, const Shard& shard, int64_t position, std::optional<uint64_t> order)
        : layout_(layout),
          pictures_(layout.PicturesOf(shard.split)),
          begin_(shard.begin),
          end_(shard.end),
          next_(begin_ + position),
          order_(order) {}

    absl::StatusOr<std::optional<Record>> Next() override {
      if (next_ >= end_) return std::nullopt;
      const Picture* picture = &pictures_[order_ ? Permuted(next_, pictures_.size(), *order_) : next_];
      ++next_;
      return Record{.load = [layout = &layout_, picture] { return layout->Load(*picture); }};
    }

    int64_t position() const override { return next_ - begin_; }

   private:
    const FolderLayout& layout_;
    std::span<const Picture> pictures_;
    int64_t begin_;
    int64_t end_;
    int64_t next_;
    std::optional<uint64_t> order_;
  };

  std::span<const Picture> PicturesOf(Split split) const {
    const auto [begin, end] = SplitRange(split, context_.config.splits());
    const auto at = [this](double place) {
      return std::ranges::lower_bound(index_.pictures(), place, {}, &Picture::place);
    };
    return {at(begin), at(end)};
  }

  // absl::OutOfRangeError if it has more than `most` bytes.
  absl::StatusOr<std::string> ReadSmall(const Url& url, int64_t most) const {
    const auto oversized = [&] {
      return absl::OutOfRangeError(absl::StrCat(url.name(), " has over ", FormatBytes(most)));
    };
    if (!url.is_local()) {
      ASSIGN_OR_RETURN(std::string bytes, context_.storage.Read(url, 0, most + 1));
      if (std::ssize(bytes) > most) return oversized();
      return bytes;
    }
    ASSIGN_OR_RETURN(const File file, File::OpenToRead(url.text()));
    ASSIGN_OR_RETURN(const int64_t size, file.Size());
    if (size > most) return oversized();
    std::string bytes(size, 0);
    RETURN_IF_ERROR(file.ReadAt(0, size, bytes.data()));
    return bytes;
  }

  absl::Status ReadFiles(const Picture& picture, Record& record) const {
    if (plan_.reads_pictures()) {
      ASSIGN_OR_RETURN(record.picture, ReadSmall(root_ / record.key, kLargestPicture));
    }
    if (!plan_.reads_captions() || picture.caption == FolderScan::kNone) return absl::OkStatus();
    if (picture.caption_folder == FolderScan::kInTable) {
      record.caption = index_.Text(picture.caption);
      return absl::OkStatus();
    }
    const Url url = root_ / index_.PathOf(picture.caption_folder, picture.caption);
    ASSIGN_OR_RETURN(const std::string bytes, ReadSmall(url, kLongestCaption));
    record.caption = DecodeCaptions(bytes, url.Shown(), context_);
    if (absl::EndsWithIgnoreCase(url.text(), ".json"))
      record.caption = CaptionIn(ParseShallowJson(*record.caption).value_or(nullptr), context_.config.captions());
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Record>> Load(const Picture& picture) const {
    context_.skipped.CountRead();
    Record record = {.key = index_.PathOf(picture.folder, picture.name), .caption_per_line = true};
    record.name = (root_ / record.key).Shown();
    const absl::Status status = ReadFiles(picture, record);
    if (absl::IsOutOfRange(status)) return context_.Skip(record, "oversized files", status.message());
    if (absl::IsInvalidArgument(status))
      return context_.Skip(record, "unreadable files", absl::StripSuffix(status.message(), "."));
    RETURN_IF_ERROR(status);
ASSIGN_OR_RETURN(const bool joined, embeddings_ == nullptr ? true : embeddings_->Join(record));
    if (!joined) return std::nullopt;
    return context_.IfUsable(std::move(record), plan_);
  }

  const Url root_;
  const FolderIndex index_;
  const std::shared_ptr<const KeyedRows> embeddings_;  // May be null.
  const ReadPlan plan_;
  const DataContext& context_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Layout>> OpenFolderLayout(const DataConfig::Source& source, FolderIndex index,
                                                         const SampleSpec& wanted, const DataContext& context) {
  ReadPlan plan = {wanted};
  ASSIGN_OR_RETURN(Url root, Url::Parse(source.url()));
  if (index.pictures().empty()) {
    return BadInput("data.url: ", root,
                    " holds no .tar shard, no embeddings and no JPEG, PNG, WebP or BMP file. For shards in folders "
                    "below it, give a pattern such as DIR/*/*.tar.");
  }
  ASSIGN_OR_RETURN(auto embeddings, KeyedRows::Open(source.image_embeddings_url(), plan.image_embed_dim, context));
  if ((embeddings == nullptr && !source.image_embeddings_url().empty()) || !source.text_embeddings_url().empty() ||
      !source.metadata_url().empty()) {
    return BadInput(
        "data.url is a folder of images. The only stored embeddings that go with it are those of `dalle2 embed "
        "--layout=rows`, as data.image_embeddings_url. Clear the other URLs.");
  }
  if (embeddings == nullptr) RETURN_IF_ERROR(plan.ComputeImageEmbeds());
  RETURN_IF_ERROR(plan.ComputeText());
  return std::make_unique<FolderLayout>(std::move(root), std::move(index), std::move(embeddings), plan, context);
}

}  // namespace dalle2
