#include "dalle2/evaluation/metric_networks.h"

#include <array>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/lpips_files.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/encoders/frozen_clip.h"
#include "dalle2/encoders/frozen_dinov2.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/io/formats/model_files.h"
#include "dalle2/io/transport/storage.h"
#include "dalle2/metrics/inception.h"
#include "dalle2/metrics/lpips.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr const char* kDinov2Key = "evaluate.fd_dinov2.model";
constexpr const char* kUsualInception =
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth";
// By Lpips::Net.
constexpr std::array kUsualLpips = {"https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
                                    "timm/vgg16.tv_in1k",
                                    "https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth"};

// Into the cache of torch.hub, which the Python metrics fill too.
absl::StatusOr<Path> Download(std::string_view address, bool offline) {
  ASSIGN_OR_RETURN(const Url url, Url::Parse(address));
  const Environment environment = CurrentEnvironment();
  const std::string home = Lookup(environment, "TORCH_HOME");
  const Path folder = Path(home.empty() ? CacheHome(environment) + "/torch" : home) / "hub/checkpoints";
  const bool usual = address == kUsualInception || std::ranges::count(kUsualLpips, address) > 0;
  Path file = folder / (usual ? url.name() : absl::StrFormat("%016x-%s", Hash(0, url.Shown()), url.name()));
  if (Exists(file)) return file;
  const absl::Status status = [&]() -> absl::Status {
    if (offline || Hub::FromEnvironment(environment).offline) return BadInput("this run is offline.");
    RETURN_IF_ERROR(MakeFolders(folder));
    ASSIGN_OR_RETURN(const File lock, WaitForLock(file.string() + ".lock"));
    if (Exists(file)) return absl::OkStatus();
    LOG(INFO) << "Downloading " << url.Shown() << ".";
    const Path draft = folder / ("partial." + file.filename().string());
    RETURN_IF_ERROR(Storage({.request = {.timeout_s = 20}, .retries = 2}).Download(url, draft));
    RETURN_IF_ERROR(ReadWeightsFile(draft).status());
    return RenameDurably(draft, file);
  }();
  if (status.ok()) return file;
  return BadInput(file.string(), " is not there, and cannot be downloaded: ", status.message(),
                  " On a node with a network, such as a login node, run `dalle2 convert fetch` with this config and "
                  "these keys, or put ",
                  url.Shown(), " there.");
}

absl::StatusOr<Path> FindWeights(std::string_view key, const std::string& name, const Config& config) {
  if (!absl::StrContains(name, "://"))
    return FindPretrained(key, name, config.encoder(), "", ChooseWeightFiles, ", a file or a URL");
  absl::StatusOr<Path> file = Download(name, config.encoder().offline());
  RETURN_IF_ERROR(At(key, file.status()));
  return file;
}

absl::StatusOr<Path> FindInception(const Config& config) {
  return FindWeights("evaluate.inception",
                     config.evaluate().has_inception() ? config.evaluate().inception() : kUsualInception, config);
}

absl::StatusOr<Path> FindLpips(const Config& config) {
  const EvaluateConfig::Lpips& lpips = config.evaluate().lpips();
  return FindWeights("evaluate.lpips.weights", lpips.has_weights() ? lpips.weights() : kUsualLpips.at(lpips.net_type()),
                     config);
}

EncoderConfig ClipForScore(const Config& config) {
  EncoderConfig encoder = config.encoder();
  if (config.evaluate().clip_score().has_clip()) encoder.set_clip(config.evaluate().clip_score().clip());
  if (encoder.clip().empty()) encoder.set_clip("ViT-L/14");
  return encoder;
}

// Returns a fingerprint of the weights.
absl::StatusOr<uint64_t> Fill(Module& network, const Path& path, TensorMap more = {}) {
  const auto wanted = [](std::string_view name) {
    return !name.starts_with("pre_logits.") && !name.starts_with("head.");
  };
  ASSIGN_OR_RETURN(TensorMap weights, IsFolder(path) ? ReadModelFolder(path, wanted) : ReadWeightsFile(path));
  weights.merge(more);
  RETURN_IF_ERROR(BindWeights(network.Parameters(), weights, path.string()));
  return FingerprintWeights(network.Parameters(), 0);
}

absl::Status AddFeatures(const Config& config, FeatureExtractor& extractor) {
  const std::set<int> layers = InceptionLayers(config.evaluate());
  std::shared_ptr<Inception> inception;
  std::shared_ptr<const FrozenDinov2> dinov2;
  if (!layers.empty()) {
    inception = std::make_shared<Inception>();
    ASSIGN_OR_RETURN(const Path path, FindInception(config));
    ASSIGN_OR_RETURN(extractor.fingerprint, Fill(*inception, path));
    for (const int layer : layers) extractor.fingerprint = Hash(extractor.fingerprint, layer);
  }
  if (config.evaluate().has_fd_dinov2()) {
    ASSIGN_OR_RETURN(dinov2, FrozenDinov2::Load(kDinov2Key, config.evaluate().fd_dinov2().model(), config.encoder()));
    extractor.fingerprint = Hash(extractor.fingerprint, dinov2->identity().fingerprint());
  }
  if (inception == nullptr && dinov2 == nullptr) return absl::OkStatus();
  extractor.describe = [layers, inception, dinov2](const at::Tensor& pictures) {
    TensorMap features;
    if (inception != nullptr) {
      MoveWeights(inception->Parameters(), pictures.device());
      for (const auto& [layer, values] : inception->Features(pictures, layers)) features[absl::StrCat(layer)] = values;
    }
    if (dinov2 != nullptr) features["dinov2"] = dinov2->On(pictures.device()).Features(pictures);
    return features;
  };
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Path>> FetchMetricNetworks(const Config& config, const Path& run_folder) {
  const EvaluateConfig& evaluate = config.evaluate();
  std::vector<Path> paths;
  if (!InceptionLayers(evaluate).empty()) {
    ASSIGN_OR_RETURN(paths.emplace_back(), FindInception(config));
  }
  if (evaluate.has_lpips()) {
    ASSIGN_OR_RETURN(paths.emplace_back(), FindLpips(config));
  }
  if (evaluate.has_fd_dinov2()) {
    ASSIGN_OR_RETURN(paths.emplace_back(),
                     FrozenDinov2::Fetch(kDinov2Key, evaluate.fd_dinov2().model(), config.encoder()));
  }
  if (evaluate.has_clip_score()) {
    ASSIGN_OR_RETURN(paths.emplace_back(), FrozenClip::Fetch(ClipForScore(config), run_folder));
  }
  return paths;
}

std::map<std::string, std::string> NetworksOfMetrics(const Config& config) {
  const EvaluateConfig& evaluate = config.evaluate();
  const std::string inception = absl::StrCat(
      "Inception v3, ", evaluate.has_inception() ? evaluate.inception() : Path(kUsualInception).filename().string());
  const EvaluateConfig::Lpips& lpips = evaluate.lpips();
  const std::map<std::string, std::string> all = {
      {"fid", inception},
      {"kid", inception},
      {"inception_score", inception},
      {"lpips", absl::StrCat(EvaluateConfig::Lpips::Net_Name(lpips.net_type()), lpips.has_weights() ? ", " : "",
                             lpips.weights())},
      {"fd_dinov2", evaluate.fd_dinov2().model()},
      {"clip_score", ClipForScore(config).clip()}};
  std::map<std::string, std::string> networks;
  for (const auto& [metric, network] : all) {
    if (ConfiguredScores(evaluate).contains(metric)) networks[metric] = WithoutCredentials(network);
  }
  return networks;
}

absl::StatusOr<FeatureExtractor> LoadMetricNetworks(const Config& config, const Path& run_folder) {
  for (const auto& [metric, network] : NetworksOfMetrics(config)) LOG(INFO) << metric << " uses " << network << ".";
  FeatureExtractor extractor;
  RETURN_IF_ERROR(AddFeatures(config, extractor));
  if (config.evaluate().has_lpips()) {
    const EvaluateConfig::Lpips::Net net = config.evaluate().lpips().net_type();
    const auto lpips = std::make_shared<Lpips>(net);
    ASSIGN_OR_RETURN(const Path path, FindLpips(config));
    RETURN_IF_ERROR(At("evaluate.lpips", Fill(*lpips, path, LpipsChannelWeights(net)).status()));
    extractor.lpips = [lpips](const at::Tensor& real, const at::Tensor& drawn) {
      MoveWeights(lpips->Parameters(), real.device());
      return lpips->Distance(real, drawn);
    };
  }
  if (!config.evaluate().has_clip_score()) return extractor;
  const absl::StatusOr<std::shared_ptr<const FrozenClip>> loaded = FrozenClip::Load(ClipForScore(config), run_folder);
  RETURN_IF_ERROR(At("evaluate.clip_score", loaded.status()));
  extractor.cosine = [clip = *loaded](const at::Tensor& drawn, const std::vector<std::string>& captions) {
    const at::Tensor tokens = at::empty({std::ssize(captions), clip->config().text().context_length()}, at::kLong);
    for (int64_t i = 0; i < tokens.size(0); ++i)
      clip->tokenizer().Encode(captions[i], {tokens[i].data_ptr<int64_t>(), static_cast<size_t>(tokens.size(1))});
    return clip->Similarity(drawn, ToDevice(tokens, drawn.device()), {drawn.device()});
  };
  return extractor;
}

}  // namespace dalle2
