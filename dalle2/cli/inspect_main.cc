#include <unistd.h>

#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/checkpoint/amendments.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/cli/command.h"
#include "dalle2/data/buckets.h"
#include "dalle2/data/loader/dataset.h"
#include "dalle2/data/survey.h"
#include "dalle2/distributed/job.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/tracking/write_report.h"
#include "gflags/gflags.h"
#include "nlohmann/json.hpp"

DEFINE_string(config, "", "A training config. Without one, give data.url.");
DEFINE_string(stage, "", "The stage of a recipe.");
DEFINE_bool(json, false, "Print the report as JSON, with up to a thousand names for each reason to skip.");
DEFINE_string(dump, "", "A folder for the first 64 samples as the model would see them: N.png, N.txt and N.npy.");
DEFINE_int32(batches, 0, "Only time this many training batches, after the first.");
DEFINE_string(
    report, "",
    "Only write a page: a run's report.html anew, or a comparison of the runs A,B,... or of a recipe's stages.");
DEFINE_string(out, "", "--report: the page's file. Default: DIR/report.html, or A/comparison.html.");
DEFINE_string(checkpoint, "", "Describe these checkpoints instead, and verify their checksums.");
#include "dalle2/encoders/open_data.h"
#include "dalle2/families/registry.h"
#include "dalle2/tracking/metrics_reader.h"

namespace dalle2 {
namespace {

using Description = nlohmann::ordered_json;

constexpr std::string_view kHelp =
    R"(Reads a data set through without training, and says what can be used and what cannot. Or describes a checkpoint.
Or writes the report of a run, or a page that compares runs.

Usage:    dalle2 inspect [--config=FILE] [--json] [--dump=DIR] [key=value ...]
          dalle2 inspect --checkpoint=DIR [--json]
          dalle2 inspect --report=DIR[,DIR...] [--out=FILE.html]
Example:  dalle2 inspect data.url=pictures data.image_size=64 --dump=seen
)";

std::string Plain(const Description& value) {
  if (value.is_number_integer()) return WithCommas(value.get<int64_t>());
  if (!value.is_structured()) return value.is_string() ? value.get<std::string>() : value.dump();
  std::vector<std::string> parts;
  for (const auto& [key, part] : value.items())
    parts.push_back(value.is_object() ? absl::StrCat(key, " ", Plain(part)) : Plain(part));
  return absl::StrJoin(parts, value.is_object() ? ", " : "; ");
}

void PrintLines(const Description& report, const std::string& indent) {
  for (const auto& [key, value] : report.items()) {
    if (value.empty()) continue;
    std::cout << indent << key << ":" << (value.is_structured() ? "" : " " + Plain(value)) << "\n";
    if (value.is_object()) PrintLines(value, indent + "  ");
    for (size_t i = 0; value.is_array() && i < std::min<size_t>(value.size(), 21); ++i)
      std::cout << indent << "  " << (i < 20 ? Plain(value[i]) : "... (--json lists more)") << "\n";
  }
}

void Print(const Description& report) {
  if (!FLAGS_json) return PrintLines(report, "");
  std::cout << report.dump(1, ' ', false, Description::error_handler_t::replace) << "\n";
}

absl::StatusOr<Description> DescribeCheckpoint(const Path& folder) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  const Manifest& manifest = reader.manifest();
  RETURN_IF_ERROR(reader.Verify());
  int64_t parameters = 0;
  for (const StoredTensor& stored : manifest.tensors())
    parameters += stored.name().starts_with("weights/") ? c10::multiply_integers(stored.shape()) : 0;
  const Config& config = manifest.config();
  const std::shared_ptr<const Family> family = MakeFamily(config);
  const SamplingTraits traits = family->Traits();
  Description report = {{"model", traits.from_size > 0 ? "upsampler" : family->name()},
                        {"parameters", parameters},
                        {"step", manifest.step()},
                        {"samples", SampleCount(manifest)},
                        {"ema", config.ema().enabled()},
                        {"build", manifest.build()}};
  if (manifest.has_live_val_loss()) report["val_loss"] = manifest.live_val_loss();
  if (manifest.has_val_loss()) report[config.ema().enabled() ? "val_loss_ema" : "val_loss"] = manifest.val_loss();
  if (manifest.has_val_loss() && !report.contains("val_loss")) {
    // Older checkpoints have only the EMA's.
    MetricsReader(folder / "../..").Read(/*to_the_end=*/true, [&](const LoggedStep& logged) {
      if (logged.step == manifest.step() && logged.values.contains("val_loss"))
        report["val_loss"] = logged.values.at("val_loss");
    });
  }
  if (traits.role != SamplingTraits::Role::kPrior) report["image_size"] = config.data().image_size();
  for (const FrozenModel& frozen : manifest.frozen())
    report[frozen.kind()] = {{"source", frozen.source()},
                             {"fingerprint", absl::StrFormat("%016x", frozen.fingerprint())}};
  for (const BranchPoint& point : manifest.branch_points())
    report["branch_points"].push_back({{"step", point.step()}, {"checkpoint", point.checkpoint()}});
  for (const Amendment& amendment : manifest.amendments()) {
    const std::vector<std::string> changes(amendment.changes().begin(), amendment.changes().end());
    report["amendments"].push_back(
        {{"step", amendment.step()}, {"samples", amendment.samples()}, {"changes", changes}});
  }
  return report;
}

Description Quantiles(const std::map<int, int64_t>& counts) {
  int64_t total = 0;
  for (const auto& [value, count] : counts) total += count;
  Description report = Description::object();
  for (const auto& [name, share] : {std::pair{"least", 0.0}, {"tenth", 0.1}, {"median", 0.5}, {"most", 1.0}}) {
    auto before = static_cast<int64_t>(share * static_cast<double>(total - 1));
    for (auto entry = counts.begin(); entry != counts.end() && before >= 0; before -= (entry++)->second)
      report[name] = entry->first;
  }
  return report;
}

// Without --json, it takes one line.
Description InOneLine(const Description& values) { return FLAGS_json ? values : Description(Plain(values)); }

Description RangeOf(const Distribution& values) {
  if (values.count() == 0) return Description::object();
  Description range = {{"samples", values.count()}};
  for (const auto& [name, share] : {std::pair{"min", 0.0},
                                    {"p10", 0.1},
                                    {"p25", 0.25},
                                    {"median", 0.5},
                                    {"p75", 0.75},
                                    {"p90", 0.9},
                                    {"max", 1.0}}) {
    const double value = values.Quantile(share);
    range[name] = FLAGS_json ? Description(value) : Description(absl::StrCat(value));
  }
  return InOneLine(range);
}

void AddMetadata(const Survey& survey, Description& report) {
  const MetadataSurvey& metadata = survey.metadata;
  if (metadata.shorter_sides().count() > 0) {
    report["sizes"] = {{"shorter_side", RangeOf(metadata.shorter_sides())},
                       {"aspect_ratio", RangeOf(metadata.aspect_ratios())}};
  }
  for (const auto& [name, values] : metadata.NumericFields()) report["fields"][name] = RangeOf(values);
  if (metadata.dropped().empty()) return;
  report["filter"] = {{"samples", metadata.samples()}, {"dropped", metadata.samples() - survey.samples}};
  for (const MetadataSurvey::Dropped& test : metadata.dropped()) {
    report["filter"]["tests"][test.test] =
        InOneLine({{"drops", test.failed}, {"only_this_drops", test.failed_no_other}, {"no_value", test.missing}});
  }
}

double MeanShare(double sum, int64_t samples) {
  return std::round(1e4 * sum / static_cast<double>(std::max<int64_t>(samples, 1))) / 1e4;
}

void AddBuckets(const Survey& survey, const std::vector<Bucket>& buckets, Description& report) {
  if (buckets.empty()) return;
  for (size_t i = 0; i < buckets.size(); ++i) report["buckets"][buckets[i].name()] = survey.by_bucket[i];
  report["cropped_share"] = {{"nearest_bucket", MeanShare(survey.cropped_by_buckets, survey.samples)},
                             {"square", MeanShare(survey.cropped_by_square, survey.samples)}};
}

absl::StatusOr<Description> SurveyAll(OpenedData data, int threads) {
  DataConfig config = data.collection.context->config;
  const DataConfig::Filter filter = config.filter();
  if (!data.collection.context->filter.empty()) {
    config.clear_filter();
    ASSIGN_OR_RETURN(Collection all, Collection::Open(config, data.encoders.spec));
    std::swap(data.collection, all);
  }
  const Collection& collection = data.collection;
  RETURN_IF_ERROR(collection.Check());
  ASSIGN_OR_RETURN(const Survey survey, SurveyData(collection, filter, threads));
  Description report;
  for (const std::unique_ptr<Layout>& layout : collection.layouts) report["sources"].push_back(layout->Describe());
  report.update({{"samples", survey.samples},
                 {"captioned", survey.captioned},
                 {"splits", survey.by_split},
                 {"formats", survey.formats},
                 {"shorter_side", Quantiles(survey.shorter_sides)},
                 {"skipped", Description::object()},
                 {"skipped_names", Description::object()}});
  if (collection.layouts[0]->read_plan().always_tokens) report["captions_cut"] = survey.captions_cut;
  for (auto& [kind, tally] : collection.context->skipped.Tallies()) {
    std::ranges::sort(tally.first);
    report["skipped"][kind] = tally.count;
    report["skipped_names"][kind] = tally.first;
  }
  for (auto& [kind, tally] : collection.context->skipped.Remarks()) {
    std::ranges::sort(tally.first);
    report["remarks"][kind] = {{"count", tally.count}, {"first", tally.first}};
  }
  if (const int64_t count = collection.context->skipped.Undecodable().count; count > 0)
    report["undecodable_captions"] = count;
  AddMetadata(survey, report);
  ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(config));
  AddBuckets(survey, buckets, report);
  report.update(
      {{"threads", threads},
       {"samples_per_s", std::round(static_cast<double>(survey.metadata.samples()) * 10 / survey.seconds) / 10}});
  return report;
}

absl::StatusOr<Description> TimeBatches(Collection collection, const Config& config, int threads,
                                        const Stopwatch& since_start) {
  const TrainConfig& train = config.train();
  const int64_t size = train.has_global_batch_size() || train.has_batch_size_per_rank()
                           ? std::max(train.global_batch_size(), train.batch_size_per_rank())
                           : 64;
  ASSIGN_OR_RETURN(const std::unique_ptr<Dataset> data, MakeDataset(std::move(collection), config.seed()));
  RETURN_IF_ERROR(data->Check());
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, data->Open({.global_batch = size, .threads = threads}));
  RETURN_IF_ERROR(source->Next().status());
  const double first = since_start.Seconds();
  const Stopwatch time;
  double cropped = 0;
  int64_t repeats = 0;
  for (int i = 0; i < FLAGS_batches; ++i) {
    ASSIGN_OR_RETURN(const Batch batch, source->Next());
    cropped += batch.cropped;
    repeats += batch.repeats;
  }
  Description report = {{"samples", size * FLAGS_batches},
                        {"threads", threads},
                        {"first_batch_s", first},
                        {"samples_per_s", static_cast<double>(size * FLAGS_batches) / time.Seconds()}};
  if (config.data().has_buckets()) {
    report["cropped_share"] = MeanShare(cropped, size * FLAGS_batches);
    report["repeated_share"] = MeanShare(static_cast<double>(repeats), size * FLAGS_batches);
  }
  return report;
}

absl::StatusOr<Description> InspectData(Config config, const Path& scratch) {
  const Stopwatch since_start;
  if (!config.data().has_image_size()) config.mutable_data()->set_image_size(256);
  const std::shared_ptr<const Family> family = MakeFamily(config);
  SampleSpec spec = family->Inputs().sample;
  spec.captions = FLAGS_batches == 0 || family->name().empty();
  spec.metadata = FLAGS_batches == 0;
  config.mutable_train()->set_device(TrainConfig::cpu);
  config.mutable_train()->clear_precision();
  config.clear_parallel();
  ASSIGN_OR_RETURN(const Job job, JoinJob(World(), config));
  RETURN_IF_ERROR(PrepareData(config, scratch));
  // The stage that it names may not be trained yet, and only the size of its input matters here.
  EncoderConfig encoder = EncodersInUse(*family);
  if (encoder.vae().starts_with("stage:")) encoder.clear_vae();
  if (encoder.clip().starts_with("stage:")) {
    encoder.clear_clip();
    spec.clip_image_size = config.data().image_size();
    spec.context_length = ClipConfig::Text().context_length();
    spec.tokenizer = &ClipTokenizer::BuiltIn();
  }
  ASSIGN_OR_RETURN(OpenedData data, OpenData(*family, encoder, spec, scratch, *job.group));
  if (!FLAGS_dump.empty()) {
    std::error_code error;
    // N.png and N.txt could be names of the data's own files.
    if (IsFolder(FLAGS_dump) && !Exists(Path(FLAGS_dump) / ".dump") && !std::filesystem::is_empty(FLAGS_dump, error))
      return BadInput("--dump: ", FLAGS_dump, " holds other files. Give a new folder.");
    RETURN_IF_ERROR(At("--dump", MakeFolders(FLAGS_dump)));
    RETURN_IF_ERROR(WriteFileAtomically(Path(FLAGS_dump) / ".dump", ""));
    for (int i = 0; i < 64; ++i) {
      for (const char* extension : {".png", ".txt", ".npy"})
        std::filesystem::remove(Path(FLAGS_dump) / absl::StrCat(i, extension), error);
    }
    RETURN_IF_ERROR(DumpSamples(data.collection, FLAGS_dump, 64, config.seed()));
  }
  return FLAGS_batches > 0 ? TimeBatches(std::move(data.collection), config, job.data_threads, since_start)
                           : SurveyAll(std::move(data), job.data_threads);
}

absl::StatusOr<int> RunInspect(const std::vector<std::string>& overrides) {
  if (FLAGS_batches < 0) return BadInput("--batches must be at least 1.");
  if (!FLAGS_out.empty() && FLAGS_report.empty()) return BadInput("--out goes with --report.");
  if (!FLAGS_report.empty()) {
    if (!overrides.empty() && (IsFolder(overrides[0]) || overrides[0].find('=') == std::string::npos)) {
      return BadInput("--report takes its runs with commas between them, and no spaces: --report=",
                      absl::StripSuffix(FLAGS_report, ","), ",", absl::StrJoin(overrides, ","));
    }
    if (!overrides.empty() || FLAGS_batches > 0 || FLAGS_json ||
        !absl::StrCat(FLAGS_config, FLAGS_stage, FLAGS_dump, FLAGS_checkpoint).empty())
      return BadInput("--report goes with nothing else but --out.");
    // Any other name could be that of one of a run's own files.
    if (!FLAGS_out.empty() && !FLAGS_out.ends_with(".html"))
      return BadInput("--out must name a file that ends in .html.");
    if (!FLAGS_out.empty() && !IsFolder(std::filesystem::absolute(FLAGS_out).parent_path()))
      return BadInput("--out is in a folder that does not exist. Make it first.");
    ASSIGN_OR_RETURN(const Path page, WriteReport(FLAGS_report, FLAGS_out));
    LOG(INFO) << "Wrote " << page.string() << ".";
    return kExitDone;
  }
  if (!FLAGS_checkpoint.empty()) {
    if (!overrides.empty() || FLAGS_batches > 0 || !absl::StrCat(FLAGS_config, FLAGS_stage, FLAGS_dump).empty())
      return BadInput("--checkpoint goes only with --json.");
    ASSIGN_OR_RETURN(const std::vector<Path> folders, FindCheckpoints(FLAGS_checkpoint));
    Description report;
    for (const Path& folder : folders) {
      ASSIGN_OR_RETURN(report[folder.string()], DescribeCheckpoint(folder));
    }
    Print(report);
    return kExitDone;
  }
  ASSIGN_OR_RETURN(const Config config, LoadOneConfig(FLAGS_config, FLAGS_stage, overrides));
  std::string scratch;  // For built-in data.
  if (IsBuiltInData(config.data().url())) {
    scratch = std::filesystem::temp_directory_path() / "dalle2-XXXXXX";
    if (mkdtemp(scratch.data()) == nullptr) return FileError("create", scratch, errno);
  }
  const absl::StatusOr<Description> report = InspectData(config, scratch);
  if (!scratch.empty()) RemoveTree(scratch).IgnoreError();
  RETURN_IF_ERROR(report.status());
  Print(*report);
  if (report->at("samples") == 0)
    return BadInput("data.url has no usable sample", report->contains("filter") ? " that passes data.filter" : "",
                    ". The report says why.");
  return kExitDone;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"inspect", dalle2::kHelp, __FILE__, dalle2::RunInspect}, argc, argv);
}
