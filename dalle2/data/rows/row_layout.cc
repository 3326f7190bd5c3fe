#include "dalle2/data/rows/row_layout.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/data/rows/keyed_rows.h"
#include "dalle2/data/rows/row_metadata.h"
#include "dalle2/data/rows/row_reader.h"
#include "dalle2/data/shard_files.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"

namespace dalle2 {
namespace {

class RowLayout : public Layout {
 public:
  // With `split_by_range`, the files' own splits are not set.
  RowLayout(std::vector<RowFiles> files, bool split_by_range, DataConfig::SplitRule rule, const ReadPlan& plan,
            std::vector<FrozenModel> frozen, const DataContext& context)
      : files_(std::move(files)),
        split_by_range_(split_by_range),
        rule_(std::move(rule)),
        plan_(plan),
        frozen_(std::move(frozen)),
        context_(context) {
    for (const RowFiles& file : files_) rows_ += file.rows;
    if (context.config.has_max_rows()) rows_ = std::min(rows_, context.config.max_rows());
    if (split_by_range_ && rule_.boundaries().empty()) CutIntoRanges();
  }

  std::string Describe() const override { return absl::StrCat(WithCommas(rows_), " rows of embeddings"); }
  const ReadPlan& read_plan() const override { return plan_; }
  std::vector<FrozenModel> Frozen() const override { return frozen_; }

  absl::Status Check() const override {
    if (!plan_.reads_captions()) WarnOfEmptyCaptions();
    return ForEachInParallel(std::ssize(files_), kWaitingThreads,
                             [this](int64_t i) { return ReadRows(files_[i], {}, 0, plan_, context_).status(); });
  }

  DataConfig::SplitRule SplitRule() const override { return rule_; }

  std::vector<Shard> Shards(Split split) const override {
    std::vector<Shard> shards;
    for (const auto& [begin, end] : Ranges(split)) AddShards(split, begin, end, shards);
    return shards;
  }

  std::optional<int64_t> Size(Split split) const override {
    int64_t samples = 0;
    if ((split_by_range_ || split == Split::kAll) && context_.filter.empty()) {
      for (const auto& [begin, end] : Ranges(split)) samples += end - begin;
      return samples;
    }
    for (const Shard& shard : Shards(split)) samples += shard.samples;
    return samples;
  }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> /*order*/) const override {
    return ReadRows(files_[shard.file], shard, position, plan_, context_);
  }

  std::vector<Shard> Parts(std::span<const double> /*cuts*/) const override {
    std::vector<Shard> parts;
    for (int64_t i = 0, before = 0; i < std::ssize(files_) && before < rows_; before += files_[i++].rows) {
      parts.push_back({.name = files_[i].image.name() + " with its text and metadata",
                       .id = Hash(0, files_[i].number),
                       .file = i,
                       .end = std::min(files_[i].rows, rows_ - before)});
    }
    return parts;
  }

  absl::StatusOr<DataPart> Stamp(const Shard& part, bool /*only_names*/) const override {
    return StampOfFiles(FilesOf(part), context_.storage);
  }
  absl::StatusOr<uint64_t> Digest(const Shard& part) const override {
    return DigestOfFiles(FilesOf(part), context_.storage);
  }

 private:
  // A prior on stored text embeddings never reads the captions, so it looks at the first of them once.
  void WarnOfEmptyCaptions() const {
    const Url& image = files_[0].image;
    const Url url = image.parent().parent() /
                    absl::StrCat("metadata/metadata_",
                                 absl::StripPrefix(Path(image.name()).stem().string(), "img_emb_"), ".parquet");
    if (files_[0].text.empty() || !context_.storage.Has(url).value_or(false)) return;
    const absl::StatusOr<ParquetFile> file = ParquetFile::Open(url, context_.storage);
    const std::optional<ParquetFile::Column> column = file.ok() ? file->FindText({"caption"}) : std::nullopt;
    if (!column) return;
    ParquetColumn captions(*file, *column);
    const int64_t rows = std::min<int64_t>(file->rows(), 1000);
    int64_t empty = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const absl::StatusOr<std::vector<std::string>> cell = captions.Read(row);
      if (cell.ok() && absl::StrJoin(*cell, "").empty()) ++empty;
    }
    if (empty == 0) return;
    context_.skipped.Remark("empty captions",
                            absl::StrCat(empty, " of the first ", rows, " rows of ", url,
                                         " have no caption, and are used with the embedding of no text"));
  }

  // Those that the model learns from.
  std::vector<Url> FilesOf(const Shard& part) const {
    const RowFiles& files = files_[part.file];
    return {files.image, files.text, plan_.always_tokens ? files.metadata : Url()};
  }

  void AddShards(Split split, int64_t begin, int64_t end, std::vector<Shard>& shards) const {
    // Enough for the most lanes, and of equal length within a file.
    const int64_t most = std::clamp<int64_t>((end - begin) / 256, 64, 1 << 17);
    for (int64_t i = 0, before = 0; i < std::ssize(files_); before += files_[i++].rows) {
      const int64_t first = std::max<int64_t>(begin - before, 0);
      const int64_t rows = std::min(end - before, files_[i].rows) - first;
      for (int64_t part = 0, parts = (rows + most - 1) / most; part < parts; ++part) {
        Shard shard = {.name = files_[i].image.name(),
                       .split = split,
                       .file = i,
                       .begin = first + rows * part / parts,
                       .end = first + rows * (part + 1) / parts};
        shard.id = Hash(Hash(files_[i].number, shard.begin), shard.end);
        if (const std::optional<uint64_t> selection = files_[i].selection) shard.id = Hash(shard.id, *selection);
        shard.samples = files_[i].splits.Count(split, shard.begin, shard.end);
        if (shard.samples > 0) shards.push_back(shard);
      }
    }
  }

  // Training takes the first rows and testing the last, as in DALLE2-pytorch. The boundaries name their files, so they
  // stay between the same rows when other files come or go.
  void CutIntoRanges() {
    const DataConfig::Splits& splits = context_.config.splits();
    const int64_t val = std::llround(splits.train() * static_cast<double>(rows_));
    const int64_t test = std::max<int64_t>(rows_ - std::llround(splits.test() * static_cast<double>(rows_)), val);
    for (int64_t row : {val, test, rows_}) {
      size_t file = 0;
      while (file + 1 < files_.size() && row > files_[file].rows) row -= files_[file++].rows;
      DataConfig::SplitRule::Row& boundary = *rule_.add_boundaries();
      boundary.set_file(files_[file].number);
      boundary.set_row(row);
    }
  }

  int64_t RowsBefore(const DataConfig::SplitRule::Row& boundary) const {
    int64_t rows = 0;
    for (const RowFiles& file : files_) {
      if (file.number < boundary.file()) rows += file.rows;
      if (file.number == boundary.file()) rows += std::min(file.rows, boundary.row());
    }
    return std::clamp<int64_t>(rows, 0, rows_);
  }

  // The rows that may be in a split, as ranges [begin, end).
  std::vector<std::pair<int64_t, int64_t>> Ranges(Split split) const {
    if (!split_by_range_ || split == Split::kAll) return {{0, rows_}};
    const int64_t val = RowsBefore(rule_.boundaries(0));
    const int64_t test = std::max(RowsBefore(rule_.boundaries(1)), val);
    const int64_t added = std::max(RowsBefore(rule_.boundaries(2)), test);
    if (split == Split::kVal) return {{val, test}};
    if (split == Split::kTest) return {{test, added}};
    return {{0, val}, {added, rows_}};
  }

  const std::vector<RowFiles> files_;
  const bool split_by_range_;
  DataConfig::SplitRule rule_;
  const ReadPlan plan_;
  const std::vector<FrozenModel> frozen_;
  const DataContext& context_;
  int64_t rows_ = 0;
};

// Pairs each file of image embeddings with the one of its number in `typed`, or else in root/USUAL. Returns whether
// there are any.
absl::StatusOr<bool> Attach(const std::string& typed, const Url& root, const std::string& usual, Url RowFiles::* field,
                            const DataContext& context, std::vector<RowFiles>& files) {
  const Storage& storage = context.storage;
  ASSIGN_OR_RETURN(const Url folder, typed.empty() ? root / usual : Url::Parse(typed));
  const std::string_view extension = field == &RowFiles::text ? ".npy" : ".parquet";
  const absl::StatusOr<std::map<int64_t, Url>> found =
      typed.empty() ? NumberedFilesIfAny(folder, extension, usual + "_", storage)
                    : NumberedFiles(folder, extension, usual + "_", false, storage);
  RETURN_IF_ERROR(found.status());
  if (typed.empty() && found->empty()) return false;
  for (RowFiles& file : files) {
    if (!found->contains(file.number))
      return BadInput(folder, " has no ", extension, " file with the number of ", file.image,
                      ". Add it, or remove that one.");
    file.*field = found->at(file.number);
  }
  if (found->rbegin()->first > files.back().number || found->begin()->first < files[0].number)
    context.NoteUnread(
        absl::StrCat(folder, " has files whose numbers no file of image embeddings has. They are not read"));
  return true;
}

// A gap is no error, because people train on a few files of a published set, and each row is whole in itself.
void WarnOfGaps(const std::map<int64_t, Url>& found, const DataContext& context) {
  const int64_t first = found.begin()->first;
  const int64_t missing = found.rbegin()->first - first + 1 - std::ssize(found);
  if (missing == 0) return;
  int64_t number = first;
  while (found.contains(number)) ++number;
  const Url& before = found.at(number - 1);
  context.NoteUnread(
      absl::StrCat(before.parent() / SplitNumber(before.name())->With(number), " is missing",
                   missing > 1 ? absl::StrCat(", and so are ", missing - 1, " more of that series") : ""));
}

// Gives each row the split that its sample has in the data that it was made of. It completes `rule`.
absl::Status AssignSplits(const StoredEmbeddings& stored, const DataContext& context, DataConfig::SplitRule& rule,
                          std::vector<RowFiles>& files) {
  const DataConfig::Splits& config = context.config.splits();
  std::map<int64_t, const EmbedRecord::Part*> parts;
  std::vector<std::vector<uint64_t>> ids(stored.record.locations_size());
  for (const EmbedRecord::Part& part : stored.record.parts()) {
    parts[std::stoll(part.number())] = &part;
    ids[part.source()].push_back(part.split_id());
  }
  std::vector<FileSplits> of_sources;
  of_sources.reserve(ids.size());
  for (int source = 0; source < std::ssize(ids); ++source) {
    of_sources.emplace_back(ids[source], config, rule, source);
    if (source == rule.whole_files_size()) rule.add_whole_files(of_sources.back().whole_files());
  }
  return ForEachInParallel(std::ssize(files), kWaitingThreads, [&](int64_t i) -> absl::Status {
    RowFiles& file = files[i];
    if (!parts.contains(file.number))
      return BadInput(file.image,
                      " is not among the files that `embed` wrote there. Move it to a folder of its own, and mix the "
                      "two with data.sources.");
    const EmbedRecord::Part& part = *parts.at(file.number);
    const FileSplits& splits = of_sources[part.source()];
    if (splits.whole_files() && !part.has_first_place()) {
      file.splits = RowSplits(splits.Of(part.split_id(), ""));
      return absl::OkStatus();
    }
    const Url metadata = stored.folder / absl::StrCat("metadata/metadata_", part.number(), ".parquet");
    ASSIGN_OR_RETURN(const std::vector<std::string> keys, ReadKeys(metadata, file.image, file.rows, context.storage));
    std::vector<Split> of_rows(keys.size());
    std::ranges::transform(keys, of_rows.begin(), [&](const std::string& key) {
      return part.has_first_place() ? SplitAt(PlaceOfPath(key), config) : splits.Of(part.split_id(), key);
    });
    file.splits = RowSplits(std::move(of_rows));
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<RowFiles>> ListImageFiles(const Url& url, const DataContext& context,
                                                     StoredEmbeddings& stored, ReadPlan& plan) {
  const Storage& storage = context.storage;
  ASSIGN_OR_RETURN(auto found, NumberedFilesIfAny(url / "img_emb", ".npy", "img_emb_", storage));
  if (found.empty()) {
    ASSIGN_OR_RETURN(found, NumberedFiles(url, ".npy", "img_emb_", false, storage));
  }
  ASSIGN_OR_RETURN(stored, StoredEmbeddings::Open(url.name() == "img_emb" ? url.parent() : url, storage));
  RETURN_IF_ERROR(stored.CheckFinished(found, context));
  if (found.empty()) return BadInput(url, " holds no .npy file whose name ends in a number.");
  if (stored.record.parts().empty()) WarnOfGaps(found, context);
  std::vector<RowFiles> files;
  files.reserve(found.size());
  for (const auto& [number, file] : found) files.push_back({.number = number, .image = file});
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
  StoredEmbeddings stored;
  ASSIGN_OR_RETURN(std::vector<RowFiles> files, ListImageFiles(url, context, stored, plan));
  const Url root = files[0].image.parent().parent();

  bool has_text = false;
  if (plan.text_embed_dim > 0 && plan.text_encoding_dim == 0) {
    ASSIGN_OR_RETURN(has_text, Attach(source.text_embeddings_url(), root, "text_emb", &RowFiles::text, context, files));
  }
  if (!has_text) RETURN_IF_ERROR(plan.ComputeText());
  if (plan.reads_captions() || plan.metadata || !context.filter.empty()) {
    ASSIGN_OR_RETURN(const bool has_metadata,
                     Attach(source.metadata_url(), root, "metadata", &RowFiles::metadata, context, files));
    if (!has_metadata && (plan.always_tokens || !context.filter.empty())) {
      return BadInput(plan.always_tokens ? "the model needs captions" : "data.filter needs the rows' metadata",
                      ", and ", root / "metadata", " holds no Parquet files. Set data.metadata_url.");
    }
  }
  const bool has_keys = files[0].image.parent().name() == "img_emb" && !stored.record.parts().empty();
  DataConfig::SplitRule rule = source.split_rule();
  const bool split_by_range = !has_keys || !rule.boundaries().empty() || stored.record.order_version() == 1 ||
                              context.config.order_version() == 1;
  if (!split_by_range) RETURN_IF_ERROR(AssignSplits(stored, context, rule, files));
  if (!context.filter.empty()) RETURN_IF_ERROR(SelectRows(source, context, files));
  if (stored.record.has_format() && stored.record.order_version() < context.config.order_version()) {
    context.NoteUnread(absl::StrCat(
        stored.folder,
        " does not record the splits of its samples, so the prior may train on images that "
        "other stages hold out. Before a new run, repeat its `dalle2 embed` command with data.order_version=2"));
  }
  return std::make_unique<RowLayout>(std::move(files), split_by_range, rule, plan, MakersOf({stored}), context);
}

}  // namespace dalle2
