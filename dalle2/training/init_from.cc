#include "dalle2/training/init_from.h"

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/differences.h"
#include "dalle2/nn/patterns.h"

namespace dalle2 {
namespace {

constexpr std::string_view kKey = "train.init_from";

using Shape = std::vector<int64_t>;
using Shapes = std::map<std::string, Shape>;

Shapes StoredShapes(const Manifest& manifest) {
  Shapes shapes;
  for (const StoredTensor& stored : manifest.tensors()) {
    if (std::string_view name = stored.name(); absl::ConsumePrefix(&name, "weights/"))
      shapes[std::string(name)] = {stored.shape().begin(), stored.shape().end()};
  }
  return shapes;
}

bool Has(const Shapes& shapes, const std::string& name, const Shape& shape) {
  return shapes.contains(name) && shapes.at(name) == shape;
}

// The entries of `shapes` that `others` lacks, or has in another shape.
Shapes Without(Shapes shapes, const Shapes& others) {
  std::erase_if(shapes, [&](const auto& entry) { return Has(others, entry.first, entry.second); });
  return shapes;
}

std::string Describe(const Shape& shape) { return absl::StrCat("[", absl::StrJoin(shape, ", "), "]"); }

// The end of a sentence, and then a line for each.
std::string List(const Shapes& shapes) {
  int64_t elements = 0;
  std::string lines;
  for (const auto& [name, shape] : shapes) {
    elements += c10::multiply_integers(shape);
    absl::StrAppend(&lines, "\n  ", name, " ", Describe(shape));
  }
  return absl::StrCat(WithCommas(elements), " parameters in ", shapes.size(),
                      shapes.size() == 1 ? " tensor:" : " tensors:", lines);
}

absl::StatusOr<bool> ReadWhatFits(const TrainConfig& config, const Path& checkpoint, Pieces weights) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(checkpoint));
  if (config.init_partial()) {
    const Shapes stored = StoredShapes(reader.manifest());
    std::erase_if(weights, [&](const Piece& piece) { return !Has(stored, piece.name, piece.shape); });
  }
  return reader.ReadWeightPieces(std::move(weights), /*averaged=*/config.init_weights() != TrainConfig::live);
}

// The config's model section, whichever family it is of. Null if there is none.
const google::protobuf::FieldDescriptor* ModelField(const Config& config) {
  return Config::GetReflection()->GetOneofFieldDescriptor(config, Config::descriptor()->FindOneofByName("model"));
}

// Imported weights may fit a network that computes something else with them.
absl::Status CheckMathematics(const Config& base, const Config& config, const Path& checkpoint) {
  if (config.train().init_partial() || ModelField(base) != ModelField(config)) return absl::OkStatus();
  std::string lines;
  for (const Difference& difference : Differences(base, config)) {
    if (difference.tied_to_weights) absl::StrAppend(&lines, "\n  ", difference.Describe());
  }
  if (lines.empty()) return absl::OkStatus();
  return BadInput(kKey, ": ", checkpoint.string(),
                  " was trained with other mathematics. Start from the resolved_config.textproto of its run, or set "
                  "train.init_partial=true to change these keys on purpose:",
                  lines);
}

}  // namespace

absl::Status CheckInitialWeights(const Config& config, const Network& network, const Path& checkpoint) {
  const TrainConfig& train = config.train();
  const absl::StatusOr<Manifest> manifest = ReadManifest(checkpoint);
  RETURN_IF_ERROR(At(kKey, manifest.status()));
  if (train.init_weights() == TrainConfig::ema && !manifest->config().ema().enabled())
    return BadInput("train.init_weights is ema, and ", checkpoint.string(), " has no EMA. Set it to live.");

  RETURN_IF_ERROR(CheckMathematics(manifest->config(), config, checkpoint));

  Shapes wanted;
  for (const auto& [name, parameter] : network.Parameters()) wanted[name] = parameter->shape;
  const Shapes stored = StoredShapes(*manifest);
  const Shapes missing = Without(wanted, stored);
  if (missing.size() == wanted.size()) {
    return BadInput(kKey, ": ", checkpoint.string(),
                    " has no parameter with the name and shape of one of this network's, so it "
                    "is of another model. Compare its config with this one.");
  }
  if (!missing.empty() && !train.init_partial()) {
    const auto& [name, shape] = *missing.begin();
    return BadInput(kKey, ": ", checkpoint.string(), " has no ", name, " of shape ", Describe(shape),
                    ", so it is of another model. Set train.init_partial=true to load the ",
                    wanted.size() - missing.size(), " of ", wanted.size(),
                    " tensors that fit, and to initialize the others.");
  }
  LOG_IF(INFO, !missing.empty()) << "train.init_partial initializes from the seed " << List(missing);
  const Shapes unused = Without(stored, wanted);
  LOG_IF(INFO, !unused.empty()) << "This network has no place for train.init_from's " << List(unused);

  const std::vector<std::string> freeze(train.freeze().begin(), train.freeze().end());
  Shapes stuck = missing;
  std::erase_if(stuck, [&](const auto& entry) { return !Selects(freeze, entry.first); });
  LOG_IF(WARNING, !stuck.empty()) << "train.freeze keeps at their initial values " << List(stuck);
  return absl::OkStatus();
}

void LogChangesFromBase(const Config& config, const Path& run_folder) {
  if (config.train().init_from().empty()) return;
  // LoadWeights reports a base that is missing, or of another kind of model.
  const absl::StatusOr<Path> checkpoint = FindCheckpoint(ResolveStage(config.train().init_from(), run_folder));
  if (!checkpoint.ok()) return;
  const absl::StatusOr<Manifest> base = ReadManifest(*checkpoint);
  const auto* model = ModelField(config);
  if (!base.ok() || model == nullptr || ModelField(base->config()) != model) return;
  const std::string section = absl::StrCat(model->name(), ".");
  std::string lines;
  for (const Difference& difference : Differences(base->config(), config)) {
    // Within a model's section, only the keys for sampling may change.
    if (difference.key.starts_with(section) && !difference.may_change)
      absl::StrAppend(&lines, "\n  ", difference.Describe());
  }
  LOG_IF(INFO, !lines.empty()) << "The weights of train.init_from were trained with other values of these keys:"
                               << lines;
}

absl::Status LoadWeights(Communicator& group, const Config& config, const Network& network,
                         const Path& run_or_checkpoint, Pieces weights) {
  // That run may be saving just now, and all ranks must take the same checkpoint.
  const auto choose = [&]() -> absl::StatusOr<std::string> {
    const absl::StatusOr<Path> found = FindCheckpoint(run_or_checkpoint);
    RETURN_IF_ERROR(At(kKey, found.status()));
    RETURN_IF_ERROR(CheckInitialWeights(config, network, *found));
    return found->string();
  };
  ASSIGN_OR_RETURN(const std::string folder, FromRankZero(group, choose));
  const absl::StatusOr<bool> averaged = ReadWhatFits(config.train(), folder, std::move(weights));
  RETURN_IF_ERROR(AllReduceStatus(group, At(kKey, averaged.status())));
  LOG(INFO) << "Starting from the " << (*averaged ? "EMA" : "live") << " weights of " << folder << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
