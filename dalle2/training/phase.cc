#include "dalle2/training/phase.h"

#include <map>
#include <ranges>

#include "absl/strings/match.h"
#include "dalle2/base/status.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/identity.h"
#include "dalle2/io/transport/url.h"
#include "dalle2/training/run_folder.h"
#include "google/protobuf/util/field_mask_util.h"

namespace dalle2 {
namespace {

using google::protobuf::util::FieldMaskUtil;

Config AsRecorded(Config config) {
  RewriteUrls(config, WithoutCredentials);
  return config;
}

// Some keys may change on any resume. They belong to an amendment only together with what they describe: the
// micro-batch with the batch, and URLs with the data.
std::vector<Difference> AmendedKeys(const Amendment& amendment) {
  const bool has_new_batch =
      amendment.before().train().global_batch_size() != amendment.after().train().global_batch_size();
  Config before = amendment.before();
  Config after = amendment.after();
  ClearSplitRules(*before.mutable_data());
  ClearSplitRules(*after.mutable_data());
  std::vector<Difference> differences = Differences(before, after);
  std::erase_if(differences, [&](const Difference& difference) {
    if (!difference.may_amend) return true;
    if (!difference.may_change || difference.key.ends_with(']')) return false;
    return !(difference.key.starts_with("train.") ? has_new_batch : amendment.has_data_before());
  });
  return differences;
}

void Undo(const Amendment& amendment, Config& config) {
  google::protobuf::FieldMask keys;
  // A list is replaced as a whole.
  for (const Difference& difference : AmendedKeys(amendment))
    keys.add_paths(difference.key.substr(0, difference.key.find('[')));
  if (keys.paths().empty()) return;
  FieldMaskUtil::MergeOptions replace;
  replace.set_replace_message_fields(true);
  replace.set_replace_repeated_fields(true);
  FieldMaskUtil::MergeMessageTo(amendment.before(), keys, replace, &config);
}

void CopySplitRules(const DataConfig& from, DataConfig& to) {
  ClearSplitRules(to);
  if (from.has_split_rule()) *to.mutable_split_rule() = from.split_rule();
  for (int i = 0; i < std::min(from.sources_size(), to.sources_size()); ++i)
    *to.mutable_sources(i)->mutable_split_rule() = from.sources(i).split_rule();
}

void CopyLength(const TrainConfig& from, TrainConfig& to) {
  to.clear_epoch_samples();
  if (from.has_epoch_samples()) to.set_epoch_samples(from.epoch_samples());
  if (from.has_epochs()) to.set_epochs(from.epochs());
  if (from.has_steps()) to.set_steps(from.steps());
}

}  // namespace

const Amendment* Phase::NewAmendment() const {
  const auto found = std::ranges::find(amendments, step, &Amendment::step);
  return found == amendments.end() ? nullptr : &*found;
}

const Amendment* Phase::NextAmendment() const {
  const auto found = std::ranges::upper_bound(amendments, step, {}, &Amendment::step);
  return found == amendments.end() ? nullptr : &*found;
}

int64_t Phase::SampleOffset(int64_t global_batch) const {
  int64_t offset = 0;
  for (const Amendment& amendment : amendments) {
    if (amendment.step() <= step) offset = amendment.samples() - amendment.step() * global_batch;
  }
  return offset;
}

Config Phase::ConfigFrom(const Config& last) const {
  if (NextAmendment() == nullptr) return last;
  Config config = last;
  std::map<std::string, std::string> with_credentials;
  RewriteUrls(config, [&](std::string_view url) { return with_credentials[WithoutCredentials(url)] = url; });
  for (const Amendment& amendment : std::views::reverse(amendments)) {
    if (amendment.step() > step) Undo(amendment, config);
  }
  const Config& recorded = NextAmendment()->before();
  CopySplitRules(recorded.data(), *config.mutable_data());
  // So many epochs of the earlier data may end before the amendment.
  if (!config.train().has_steps()) CopyLength(recorded.train(), *config.mutable_train());
  // The record has no credentials, so a URL that the last config also has takes them from there.
  bool lacks_credentials = false;
  RewriteUrls(config, [&](std::string_view url) {
    if (const auto found = with_credentials.find(WithoutCredentials(url)); found != with_credentials.end())
      return found->second;
    lacks_credentials = lacks_credentials || absl::StrContains(url, "***");
    return std::string(url);
  });
  // The earlier data cannot be read then, and comparing the present data with the checkpoint's will tell the user.
  if (lacks_credentials) *config.mutable_data() = last.data();
  return config;
}

void Phase::SetNewAmendment(std::optional<Amendment> amendment) {
  std::erase_if(amendments, [this](const Amendment& recorded) { return recorded.step() == step; });
  if (!amendment) return;
  amendments.insert(std::ranges::upper_bound(amendments, step, {}, &Amendment::step), *std::move(amendment));
}

void Phase::AddTo(Manifest& manifest) const {
  *manifest.mutable_data() = data;
  manifest.mutable_branch_points()->Assign(branch_points.begin(), branch_points.end());
  for (const Amendment& amendment : amendments) {
    if (amendment.step() <= step) *manifest.add_amendments() = amendment;
  }
  // Whoever reads the data by this config, as `evaluate` does, then holds out what the run held out.
  if (!manifest.amendments().empty())
    *manifest.mutable_config()->mutable_data() = WithSplitRules(manifest.config().data(), data);
}

void Phase::Broadcast(Communicator& group) {
  Manifest message;
  message.set_step(step);
  message.mutable_amendments()->Assign(amendments.begin(), amendments.end());
  message.mutable_branch_points()->Assign(branch_points.begin(), branch_points.end());
  *message.mutable_data() = data;
  CHECK(message.ParseFromString(dalle2::Broadcast(group, message.SerializeAsString())));
  step = message.step();
  amendments.assign(message.amendments().begin(), message.amendments().end());
  branch_points.assign(message.branch_points().begin(), message.branch_points().end());
  data = message.data();
}

absl::StatusOr<Phase> ReadPhase(const Path& folder, const std::optional<Manifest>& saved, const Config& config) {
  Phase phase;
  ASSIGN_OR_RETURN(phase.amendments, ReadAmendments(folder, saved));
  if (saved) {
    phase.step = saved->step();
    phase.branch_points.assign(saved->branch_points().begin(), saved->branch_points().end());
  }
  const Amendment* next = phase.NextAmendment();
  if (next == nullptr || LastingDifferences(phase.amendments.back().after(), config).empty()) return phase;
  LOG(WARNING) << "the run goes on from step " << phase.step << " with the new config, so the changes that it had "
               << "recorded from step " << next->step() << " on are dropped.";
  std::erase_if(phase.amendments, [&](const Amendment& amendment) { return amendment.step() > phase.step; });
  return phase;
}

std::optional<Amendment> MakeAmendment(const Manifest& saved, const Config& config,
                                       const std::vector<std::string>& data_changes) {
  Amendment amendment;
  amendment.set_step(saved.step());
  amendment.set_samples(SampleCount(saved));
  *amendment.mutable_before() = AsRecorded(saved.config());
  *amendment.mutable_before()->mutable_data() = WithSplitRules(amendment.before().data(), saved.data());
  *amendment.mutable_after() = AsRecorded(config);
  if (!data_changes.empty() || saved.config().data().sources_size() != config.data().sources_size())
    amendment.set_data_before(Fingerprint(saved.data()));
  for (const Difference& difference : AmendedKeys(amendment)) amendment.add_changes(difference.Describe());
  if (!data_changes.empty()) amendment.add_changes(absl::StrCat("the data (", JoinChanges(data_changes), ")"));
  return amendment.changes().empty() ? std::nullopt : std::optional(amendment);
}

}  // namespace dalle2
