#include "dalle2/data/folder/folder_layout.h"

#include <unistd.h>

#include <bit>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/folder/folder_metadata.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/rows/keyed_rows.h"
#include "dalle2/data/selection.h"
#include "dalle2/data/shuffle.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

using Picture = FolderScan::Picture;

// A power of two, as the lanes are, so that they finish an epoch together.
int64_t ShardsFor(int64_t images) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(images / 64, 1, 256)));
}

class FolderLayout : public Layout {
 public:
  FolderLayout(Url root, std::string location, FolderIndex index, std::shared_ptr<const KeyedRows> embeddings,
               const ReadPlan& plan, const DataContext& context)
      : root_(std::move(root)),
        location_(std::move(location)),
        index_(std::move(index)),
        embeddings_(std::move(embeddings)),
        plan_(plan),
        context_(context),
        fingerprint_(index_.fingerprint()) {}

  // Applies data.filter, and reads what else the plan needs.
  absl::Status Start(const DataConfig::Source& source) {
    if (plan_.metadata) {
      ASSIGN_OR_RETURN(metadata_, FolderMetadata::Open(root_, index_, context_));
    }
    if (context_.filter.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<bool> passes, SelectImages(source, root_, index_, context_));
    std::vector<Picture>& selected = selected_.emplace();
    for (size_t i = 0; i < passes.size(); ++i) {
      if (passes[i]) selected.push_back(index_.pictures()[i]);
    }
    fingerprint_ = Hash(fingerprint_, HashOfSelection(passes));
    return absl::OkStatus();
  }

  std::string Describe() const override {
    return absl::StrCat("a folder of ", WithCommas(std::ssize(index_.pictures())), " pictures");
  }
  const ReadPlan& read_plan() const override { return plan_; }

  std::vector<FrozenModel> Frozen() const override {
    return embeddings_ == nullptr ? Layout::Frozen() : MakersOf({embeddings_->stored()});
  }

  std::vector<Url> EmbeddingFiles() const override {
    return embeddings_ == nullptr ? std::vector<Url>() : embeddings_->files();
  }

  absl::Status Check() const override {
    for (const uint64_t row : index_.unmatched())
      context_.skipped.Note("rows with no picture", absl::StrCat(index_.Text(row), ": there is no such picture"));
    for (const uint64_t warning : index_.undecodable()) context_.skipped.NoteUndecodable(index_.Text(warning));
    for (const uint64_t text : index_.unread()) context_.skipped.Remark(kUnreadFiles, index_.Text(text));
    if (embeddings_ != nullptr) RETURN_IF_ERROR(embeddings_->stored().CheckMadeOf(*this, location_, context_));
    const auto captioned = [](const Picture& picture) { return picture.caption != FolderScan::kNone; };
    if (!plan_.always_tokens || plan_.optional_captions || std::ranges::any_of(index_.pictures(), captioned))
      return absl::OkStatus();
    return BadInput("the model needs captions, and ", root_,
                    " has none. Put a.txt beside a.jpg, or add a metadata.csv.");
  }

  std::vector<Shard> Shards(Split split) const override {
    const int64_t size = std::ssize(PicturesOf(split));
    const int64_t count = ShardsFor(size);
    std::vector<Shard> shards;
    for (int64_t i = 0; i < count && size > 0; ++i) {
      shards.push_back({.name = root_.Shown(),
                        .id = Hash(fingerprint_, i),
                        .split = split,
                        .begin = size * i / count,
                        .end = size * (i + 1) / count});
      shards.back().samples = shards.back().end - shards.back().begin;
    }
    return shards;
  }

  std::optional<int64_t> Size(Split split) const override { return PicturesOf(split).size(); }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> order) const override {
    if (!shard.first_place || !selected_) return std::make_unique<Reader>(*this, shard, position, order);
    // A part is a range of all images, and the reader takes a range of the selected ones.
    const auto selected_before = [this](int64_t image) {
      const double place = image < std::ssize(index_.pictures()) ? index_.pictures()[image].place : 1;
      return std::ranges::lower_bound(*selected_, place, {}, &Picture::place) - selected_->begin();
    };
    const Shard range = {.begin = selected_before(shard.begin), .end = selected_before(shard.end)};
    return std::make_unique<Reader>(*this, range, position, order);
  }

  std::vector<Shard> Parts(std::span<const double> cuts) const override {
    const std::span<const Picture> pictures = index_.pictures();
    std::vector<double> places(cuts.begin(), cuts.end());
    if (places.empty()) {
      const int64_t count = ShardsFor(std::ssize(pictures));
      for (int64_t i = 0; i < count; ++i)
        places.push_back(i == 0 ? 0 : pictures[std::ssize(pictures) * i / count].place);
    }
    const auto index_at = [&](double place) {
      return std::ranges::lower_bound(pictures, place, {}, &Picture::place) - pictures.begin();
    };
    std::vector<Shard> parts;
    parts.reserve(places.size());
    for (size_t i = 0; i < places.size(); ++i) {
      parts.push_back({.name = root_.Shown(),
                       .id = Hash(i, "folder"),
                       .begin = index_at(places[i]),
                       .end = index_at(i + 1 < places.size() ? places[i + 1] : 1),
                       .first_place = places[i]});
    }
    return parts;
  }

  absl::StatusOr<DataPart> Stamp(const Shard& part, bool only_names) const override {
    DataPart stamp;
    stamp.set_images(part.end - part.begin);
    uint64_t sizes = 1;
    for (const Picture& picture : index_.pictures().subspan(part.begin, part.end - part.begin)) {
      stamp.set_names(Hash(stamp.names(), std::bit_cast<uint64_t>(picture.place)));
      if (!only_names && picture.caption_folder == FolderScan::kInTable)
        sizes = Hash(sizes, index_.Text(picture.caption));
    }
    if (only_names) return stamp;
    const std::vector<Url> files = FilesOf(part);
    ASSIGN_OR_RETURN(const auto infos, context_.storage.StatAll(files));
    uint64_t times = 1;
    uint64_t newest_time = 0;
    for (size_t i = 0; i < files.size(); ++i) {
      const FileInfo info = infos[i].value_or(FileInfo());
      stamp.set_bytes(stamp.bytes() + info.bytes);
      sizes = Hash(sizes, info.bytes);
      times = Hash(times, info.stamp);
      if (!root_.is_local() || info.stamp <= newest_time) continue;
      newest_time = info.stamp;
      stamp.set_newest(files[i].text());
    }
    stamp.set_sizes(sizes);
    stamp.set_stamp(times);
    return stamp;
  }

  absl::StatusOr<uint64_t> Digest(const Shard& part) const override {
    if (!root_.is_local()) return 0;
    // A file that cannot be opened is skipped when its turn comes.
    std::vector<Url> files = FilesOf(part);
    std::erase_if(files, [](const Url& file) { return access(file.text().c_str(), R_OK) != 0; });
    return DigestOfFiles(files, context_.storage);
  }

 private:
  // The images of a part, and their caption files.
  std::vector<Url> FilesOf(const Shard& part) const {
    std::vector<Url> files;
    for (const Picture& picture : index_.pictures().subspan(part.begin, part.end - part.begin)) {
      files.push_back(root_ / index_.PathOf(picture.folder, picture.name));
      if (picture.caption != FolderScan::kNone && picture.caption_folder != FolderScan::kInTable)
        files.push_back(root_ / index_.PathOf(picture.caption_folder, picture.caption));
    }
    return files;
  }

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
      return Record{.load = [layout = &layout_, picture] { return layout->Load(*picture); },
                    .read_size = [layout = &layout_, picture] { return layout->SizeOf(*picture); }};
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
    const std::span<const Picture> pictures = selected_ ? std::span<const Picture>(*selected_) : index_.pictures();
    const auto at = [&](double place) { return std::ranges::lower_bound(pictures, place, {}, &Picture::place); };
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
      record.caption = CaptionInJsonFile(*record.caption, record.name, context_);
    return absl::OkStatus();
  }

  absl::Status ReadMetadata(const FolderMetadata& folder, Record& record) const {
    ASSIGN_OR_RETURN(record.metadata, folder.ReadFields(record.key, context_.storage));
    if (!plan_.reads_pictures())
      return folder.ReadSize(record.key, /*upright=*/true, context_.storage, record.metadata);
    record.metadata.ReadSize(record.picture);
    return absl::OkStatus();
  }

  absl::StatusOr<SampleMetadata> SizeOf(const Picture& picture) const {
    return FolderMetadata::SizeOf(root_, index_.PathOf(picture.folder, picture.name), context_);
  }

  absl::StatusOr<std::optional<Record>> Load(const Picture& picture) const {
    context_.skipped.CountRead();
    Record record = {.key = index_.PathOf(picture.folder, picture.name), .caption_per_line = true};
    record.name = (root_ / record.key).Shown();
    const absl::Status status = ReadFiles(picture, record);
    if (absl::IsOutOfRange(status)) return context_.Skip(record, "oversized files", status.message());
    // A server that refuses a file may have lost our credentials, which says nothing about the file.
    if (absl::IsInvalidArgument(status) && root_.is_local())
      return context_.Skip(record, "unreadable files", absl::StripSuffix(status.message(), "."));
    RETURN_IF_ERROR(status);
    if (metadata_) RETURN_IF_ERROR(ReadMetadata(*metadata_, record));
ASSIGN_OR_RETURN(const bool joined, embeddings_ == nullptr ? true : embeddings_->Join(record));
    if (!joined) return std::nullopt;
    return context_.IfUsable(std::move(record), plan_);
  }

  const Url root_;
  const std::string location_;
  const FolderIndex index_;
  const std::shared_ptr<const KeyedRows> embeddings_;  // May be null.
  const ReadPlan plan_;
  const DataContext& context_;
  uint64_t fingerprint_;                    // Of the images that the shards hold.
  std::optional<FolderMetadata> metadata_;  // If the plan asks for it.
  // If there is a filter, the images that pass it. Parts and their stamps are of all images.
  std::optional<std::vector<Picture>> selected_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Layout>> OpenFolderLayout(const DataConfig::Source& source, FolderIndex index,
                                                         const SampleSpec& wanted, const DataContext& context) {
  ReadPlan plan = {wanted};
  ASSIGN_OR_RETURN(Url root, Url::Parse(source.url()));
  if (index.pictures().empty()) {
    const std::string others =
        index.unread().empty() ? "" : absl::StrCat(" Its ", index.Text(index.unread().back()), ".");
    return BadInput(
        "data.url: ", root,
        " holds no .tar shard, no Parquet file of images, no embeddings and no JPEG, PNG, WebP, BMP, TIFF or GIF file.",
        others);
  }
  ASSIGN_OR_RETURN(auto embeddings, OpenOnlyKeyedRows(source, "a folder of images", root, context, plan));
  auto layout = std::make_unique<FolderLayout>(std::move(root), LocationOf(source), std::move(index),
                                               std::move(embeddings), plan, context);
  RETURN_IF_ERROR(layout->Start(source));
  return layout;
}

}  // namespace dalle2
