#include "dalle2/evaluation/evaluate.h"

#include <span>

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/loader/dataset.h"
#include "dalle2/data/scan.h"
#include "dalle2/encoders/open_data.h"
#include "dalle2/evaluation/metric_networks.h"
#include "dalle2/families/make_task.h"
#include "dalle2/io/image/image.h"
#include "dalle2/sampling/generate.h"
#include "dalle2/training/evaluator.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/split_rules.h"

namespace dalle2 {
namespace {

constexpr int64_t kBatch = 64;

Path RunFolderOf(const Path& checkpoint) { return (checkpoint / "../..").lexically_normal(); }

at::Tensor PicturesIn(const TensorMap& batch) { return ToModelInput(batch, at::kCPU).at(keys::kImage); }

absl::StatusOr<Collection> OpenPictures(std::string_view flag, const std::string& url, DataConfig data) {
  data.set_url(url);
  if (flag == "--generated") data.clear_filter();  // It chooses among the real images.
  absl::StatusOr<Collection> collection = Collection::Open(data, {.captions = true});
  RETURN_IF_ERROR(At(flag, collection.ok() ? collection->Check() : collection.status()));
  return collection;
}

// Until `visit` says that it has had enough.
absl::Status ScanAll(const Collection& collection, const std::function<absl::StatusOr<bool>(const Record&)>& visit) {
  const Layout& layout = *collection.layouts[0];
  const auto each = [&](const std::vector<Record>& records) -> absl::Status {
    for (const Record& record : records) {
      ASSIGN_OR_RETURN(const std::optional<Record> loaded, record.load ? record.load() : std::optional(record));
      if (!loaded) continue;
      ASSIGN_OR_RETURN(const bool enough, visit(*loaded));
      if (enough) return absl::CancelledError();
    }
    return absl::OkStatus();
  };
  for (const Shard& shard : layout.Parts({})) {
    if (absl::Status status = ScanRecords(layout, shard, kBatch, each); !status.ok())
      return absl::IsCancelled(status) ? absl::OkStatus() : status;
  }
  return absl::OkStatus();
}

// Visits up to `most` images in batches, and returns how many. One that `sample` wrote has its prompt for a caption.
absl::StatusOr<int64_t> VisitPictures(const Collection& collection, int64_t most, const Job& job,
                                      const std::function<void(const Scanned&)>& visit) {
  int64_t count = 0;
  std::vector<Record> records;
  const auto flush = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Scanned scanned, Decode(std::exchange(records, {}), collection.layouts[0]->read_plan(),
                                                   *collection.context, std::nullopt, job.data_threads));
    if (!scanned.facts.empty()) visit(scanned);
    count += std::ssize(scanned.facts);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(ScanAll(collection, [&](const Record& record) -> absl::StatusOr<bool> {
    records.push_back(record);
    if (!record.caption) records.back().caption = PngNote(record.picture, "prompt");
    if (std::ssize(records) == std::min(kBatch, most - count)) RETURN_IF_ERROR(flush());
    return count == most;
  }));
  if (!records.empty()) RETURN_IF_ERROR(flush());
  if (const std::string skipped = collection.context->skipped.Summary(); !skipped.empty() && job.group->rank() == 0)
    LOG(WARNING) << "Skipped " << skipped << ".";
  if (count == 0)
    return BadInput(WithoutCredentials(collection.context->config.url()), " has no image that can be read.");
  return count;
}

absl::StatusOr<int> SizeOfFirst(const std::string& url, DataConfig data) {
  data.set_image_size(1);
  ASSIGN_OR_RETURN(const Collection collection, OpenPictures("--generated", url, data));
  int size = 0;
  RETURN_IF_ERROR(ScanAll(collection, [&](const Record& record) {
    if (const absl::StatusOr<EncodedImage> image = EncodedImage::Open(record.picture); image.ok())
      size = std::min(image->width(), image->height());
    return size > 0;
  }));
  if (size == 0) return BadInput("--generated has no image that can be read.");
  return size;
}

// What a real image and a generated one are paired by: the key, less an image's extension.
std::string Stem(const std::string& key) {
  return IsImageName(Path(key).filename().string()) ? key.substr(0, key.rfind('.')) : key;
}

class ImageEvaluator {
 public:
  ImageEvaluator(const Config& config, const FeatureExtractor& extractor, const Job& job)
      : group_(*job.group),
        pairs_(config.evaluate().has_lpips()),
        sheet_(config.evaluate(), extractor, group_, job.device,
               absl::StrCat(config.data().url(), config.data().image_size())) {}

  void AddReal(const Scanned& real) {
    sheet_.AddReal(ShareOf(group_, PicturesIn(real.batch)), std::ssize(real.facts));
    for (int64_t row = 0; const SampleFacts& facts : real.facts)
      real_[Stem(facts.key)] = {pairs_ ? real.batch.at(keys::kImage)[row++] : at::Tensor(), facts.caption};
  }

  void AddGenerated(const Scanned& drawn) {
    const at::Tensor pictures = PicturesIn(drawn.batch);
    const int64_t count = pictures.size(0);
    sheet_.AddGenerated(ShareOf(group_, pictures), count);
    std::vector<std::string> captions;
    const at::Tensor own = ShareOf(group_, at::arange(count));
    for (const int64_t row : std::span(own.data_ptr<int64_t>(), own.numel())) {
      const SampleFacts& facts = drawn.facts[row];
      captions.push_back(facts.caption.empty() && real_.contains(Stem(facts.key)) ? real_[Stem(facts.key)].second
                                                                                  : facts.caption);
    }
    sheet_.AddCaptioned(ShareOf(group_, pictures), captions, count);
    Tensors left;
    Tensors right;
    for (int64_t row = 0; pairs_ && row < count; ++row) {
      const auto partner = real_.find(Stem(drawn.facts[row].key));
      if (partner == real_.end()) continue;
      left.push_back(partner->second.first);
      right.push_back(pictures[row]);
    }
    if (!left.empty())
      sheet_.AddPairs(ShareOf(group_, PicturesIn({{keys::kImage, at::stack(left)}})), ShareOf(group_, at::stack(right)),
                      std::ssize(left));
  }

  Metrics Finish() { return sheet_.Finish(group_.rank() == 0); }

 private:
  Communicator& group_;
  bool pairs_;
  ScoreSheet sheet_;
  std::map<std::string, std::pair<at::Tensor, std::string>> real_;
};

// Scoring on other data may be meant, so that is only a warning.
absl::Status CheckData(const Dataset& data, DataIdentity trained_on) {
  RETURN_IF_ERROR(data.CheckFiles());
  if (trained_on.sources().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> changes, data.Identify(trained_on));
  LOG_IF(WARNING, !changes.empty())
      << "data.url is not the data that the checkpoint was trained on, so the results will differ from its run's: "
      << JoinChanges(changes) << ".";
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Metrics> EvaluateCheckpoint(const Path& checkpoint, Config config, bool averaged, const Job& job) {
  Communicator& group = *job.group;
  if (!averaged) config.mutable_ema()->set_enabled(false);
  config.clear_stopping();
  config.clear_checkpoint();
  RETURN_IF_ERROR(ResolveAndCheckConfig(config, std::nullopt, group.size(), checkpoint));
  ASSIGN_OR_RETURN(const Task task, MakeTask(config, job.device));
  const Path folder = RunFolderOf(checkpoint);
  RETURN_IF_ERROR(OnRankZero(group, [&] { return task.prepare_data(task.config.data(), folder); }));
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(checkpoint));
  absl::StatusOr<TrainingData> training_data = task.open_data(
      WithSplitRules(task.config.data(), SplitRulesOfRun(reader.manifest(), task.config.data())), folder, group);
  RETURN_IF_ERROR(AllReduceStatus(group, training_data.status()));
  RETURN_IF_ERROR(LongWorkOnRankZero(group, [&] { return CheckData(*training_data->data, reader.manifest().data()); }));
  RETURN_IF_ERROR(MergeFrozen(FrozenOf(reader.manifest()), "the checkpoint was trained with", "the config now has",
                              training_data->frozen));
  ASSIGN_OR_RETURN(const std::unique_ptr<Stepper> stepper, Stepper::Create(task, job, training_data->encode, folder));
  RETURN_IF_ERROR(AllReduceStatus(group, stepper->Load([&](Pieces state) {
    std::erase_if(state, [](const Piece& piece) {
      return !piece.name.starts_with("weights/") && !piece.name.starts_with("ema/");
    });
    return reader.ReadPieces(state);
  })));
  LOG(INFO) << "Scoring the " << (stepper->has_ema() ? "EMA" : "live") << " weights of " << checkpoint.string() << ".";
  Evaluator evaluator(task, job, *training_data, *stepper, [] { return false; });
  Metrics metrics = {{"step", reader.manifest().step()}};
  RETURN_IF_ERROR(evaluator.AddLosses(Split::kVal, metrics));
  if (!ConfiguredScores(config.evaluate()).empty()) RETURN_IF_ERROR(evaluator.AddScores(metrics));
  return metrics;
}

absl::StatusOr<Metrics> EvaluateCascade(Cascade& cascade, Config config, bool averaged, const Job& job) {
  const Path folder = RunFolderOf(cascade.decoders.back().folder);
  RETURN_IF_ERROR(CheckEvaluateConfig(config.evaluate(), config.data().image_size()));
  ASSIGN_OR_RETURN(const FeatureExtractor extractor, LoadMetricNetworks(config, folder));
  // The stages generate from captions alone.
  ForgetStoredEmbeddings(*config.mutable_data());
  RETURN_IF_ERROR(PrepareData(config, folder));
  ASSIGN_OR_RETURN(OpenedData opened, OpenData(*MakeFamily(config), {}, {.captions = true}, folder, *job.group));
  ASSIGN_OR_RETURN(const std::unique_ptr<Dataset> data, MakeDataset(std::move(opened.collection), 0));
  RETURN_IF_ERROR(data->CheckFiles());
  ASSIGN_OR_RETURN(const Dataset::Count count, data->CountSamples(Split::kVal, config.evaluate().samples()));
  if (count.samples == 0)
    return BadInput("the data has no validation split, whose captions would be the prompts. Set data.splits.val.");
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, data->Open({.split = Split::kVal,
                                                                     .global_batch = count.samples,
                                                                     .threads = job.data_threads,
                                                                     .training = false,
                                                                     .exactly = count.samples}));
  ASSIGN_OR_RETURN(const Batch real, source->Next());
  const GenerationRequest request = {.prompts = CaptionsOf(real.tensors),
                                     .batch_size = config.evaluate().batch_size(),
                                     .averaged = averaged,
                                     .encoder = config.encoder()};
  if (std::ranges::count(request.prompts, "") == count.samples)
    return BadInput("the stages sample from captions, and the data has none. Give --checkpoint one stage.");
  ASSIGN_OR_RETURN(const GenerationInputs inputs, GenerationInputs::Read(request, cascade));
  ScoreSheet sheet(config.evaluate(), extractor, *job.group, job.device,
                   absl::StrCat(config.data().url(), config.data().image_size(), " ", count.samples));
  RETURN_IF_ERROR(Generate(cascade, request, inputs, job, [&](int64_t first, const at::Tensor& drawn) {
    const int64_t rows = drawn.size(0);
    const at::Tensor pictures = PicturesIn(SliceBatch(real.tensors, first, first + rows));
    sheet.AddReal(pictures, rows);
    sheet.AddGenerated(drawn, rows);
    sheet.AddPairs(pictures, drawn, rows);
    sheet.AddCaptioned(drawn, {request.prompts.begin() + first, request.prompts.begin() + first + rows}, rows);
    return absl::OkStatus();
  }));
  Metrics metrics = {{"pictures", count.samples}};
  std::ranges::move(sheet.Finish(/*announce=*/true), std::back_inserter(metrics));
  return metrics;
}

absl::StatusOr<Metrics> EvaluateImages(const std::string& real, const std::string& generated, Config config,
                                       const Job& job) {
  DataConfig& data = *config.mutable_data();
  if (!data.has_image_size()) {
    ASSIGN_OR_RETURN(const int size, SizeOfFirst(generated, data));
    data.set_image_size(size);
  }
  data.set_url(real);
  RETURN_IF_ERROR(CheckEvaluateConfig(config.evaluate(), data.image_size()));
  ASSIGN_OR_RETURN(const Collection drawn, OpenPictures("--generated", generated, data));
  ASSIGN_OR_RETURN(const FeatureExtractor extractor, LoadMetricNetworks(config, ""));
  ImageEvaluator scorer(config, extractor, job);
  const int64_t most = config.evaluate().has_samples() ? config.evaluate().samples() : INT64_MAX;
  Metrics metrics = {{"image_size", int64_t{data.image_size()}}};
  if (!real.empty()) {
    ASSIGN_OR_RETURN(const Collection pictures, OpenPictures("--real", real, data));
    ASSIGN_OR_RETURN(const int64_t count,
                     VisitPictures(pictures, most, job, [&](const Scanned& batch) { scorer.AddReal(batch); }));
    metrics.emplace_back("real", count);
  }
  ASSIGN_OR_RETURN(const int64_t count,
                   VisitPictures(drawn, most, job, [&](const Scanned& batch) { scorer.AddGenerated(batch); }));
  metrics.emplace_back("generated", count);
  std::ranges::move(scorer.Finish(), std::back_inserter(metrics));
  return metrics;
}

}  // namespace dalle2
