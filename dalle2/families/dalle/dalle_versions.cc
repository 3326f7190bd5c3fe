#include "dalle2/families/dalle/dalle_versions.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

// Both ends are releases, and are included.
struct Range {
  bool Holds(const Version& version) const { return oldest <= version && version <= newest; }
  std::string ToString() const {
    if (oldest == Version()) return absl::StrCat("DALLE-pytorch ", newest.ToString(), " or older");
    return absl::StrCat("DALLE-pytorch ", oldest.ToString(), oldest == newest ? "" : " to " + newest.ToString());
  }

  Version oldest;
  Version newest;
};

// A release that computes something else than the one before, with the same parameters.
struct Change {
  Version since;
  bool matters;  // To this model.
  std::string_view before;
};

// The number of wrappers around the first parameter whose name ends in `suffix`.
int64_t Wrappers(const Pickled& weights, std::string_view suffix) {
  for (const auto& [key, value] : weights.entries) {
    if (!key->text.starts_with("transformer.") || !key->text.ends_with(suffix)) continue;
    const std::vector<std::string_view> levels = absl::StrSplit(key->text, '.');
    return std::ranges::count(levels, "fn");
  }
  return 0;
}

bool LacksPaddingTokens(const Pickled& weights, const DalleConfig& config) {
  const Pickled& table = weights["text_emb.weight"];
  return TorchFile::IsTensor(table) &&
         TorchFile::Shape(table) == std::vector<int64_t>{config.num_text_tokens(), config.dim()};
}

// The stored table of rotary angles has a row for each position, and its first column is for the text's positions.
bool ImageIsAtTextPositionZero(const TorchFile& file, const Pickled& weights) {
  const absl::StatusOr<at::Tensor> angles = file.Tensor(weights["transformer.pos_emb"]);
  if (!angles.ok() || angles->dim() < 2 || angles->numel() == 0) return false;
  return angles->flatten(0, -2)[-1][0].item<double>() == 0;
}

Range RangeOfKeys(const TorchFile& file, const DalleConfig& config) {
  const Pickled& weights = file.root()["weights"];
  const DalleKeys keys = DalleKeys::Of(weights);
  if (keys.cache_wrappers) return {{1, 4, 0}, kNewestDalle};
  if (LacksPaddingTokens(weights, config)) return {{}, {0, 8, 3}};
  if (TorchFile::IsTensor(weights["logits_mask"])) return {{0, 9, 0}, {0, 9, 6}};
  if (keys.shifted_logits) return {{0, 12, 1}, {0, 12, 4}};
  if (!keys.rotary_emb) return {{0, 10, 0}, {1, 2, 2}};
  return ImageIsAtTextPositionZero(file, weights) ? Range{{1, 0, 2}, {1, 0, 2}} : Range{{1, 0, 3}, {1, 2, 2}};
}

absl::Status CheckChanges(const Range& range, const DalleConfig& config) {
  const bool has_conv = std::ranges::count(config.attn_types(), DalleConfig::conv_like) > 0;
  // The newest comes first, so that following one error's advice leads to no other.
  for (const auto& [since, matters, before] :
       {Change{{1, 5, 0}, has_conv, "conv_like attention had its window centred on the token, and not ending at it"},
        Change{{1, 0, 3}, config.rotary_emb(), "rotary_emb gave the image's tokens the position of the text's start"},
        Change{{0, 9, 1}, true, "each caption ended in an end-of-text token"}}) {
    if (!matters || range.oldest >= since) continue;
    if (range.newest >= since) {
      return BadInput("it names no version, and has the parameters of ", range.ToString(), ". Before ",
                      since.ToString(), ", ", before,
                      ". Name the version that trained it. It is likely --saved_by=", range.newest.ToString(), ".");
    }
    return BadInput("it was saved by ", range.ToString(), ". Before ", since.ToString(), ", ", before,
                    ", so it would generate other images here. Generate with the version that trained it. Or import "
                    "it with --saved_by=",
                    since.ToString(), ", and train it on until it has adapted.");
  }
  return absl::OkStatus();
}

}  // namespace

DalleKeys DalleKeys::Of(const Pickled& weights) {
  // LayerScale and PreNorm wrap every branch.
  const int64_t around_feed_forward = Wrappers(weights, ".net.0.weight");
  return {.shift_tokens = around_feed_forward > 2,
          .rotary_emb = !TorchFile::IsTensor(weights["text_pos_emb.weight"]),
          .cache_wrappers = Wrappers(weights, ".to_qkv.weight") > around_feed_forward,
          .shifted_logits = TorchFile::IsTensor(weights["to_logits.2.weight"])};
}

std::string DalleKeys::NameOf(const DalleConfig& config, const std::string& ours) const {
  std::string name = ours;
  if (shifted_logits) absl::StrReplaceAll({{"to_logits.0.", "to_logits.1."}, {"to_logits.1.", "to_logits.2."}}, &name);
  if (cache_wrappers) return name;
  // One of them is around each attention, and one around each shift.
  absl::StrReplaceAll({{".fn.to_", ".to_"}}, &name);
  if (config.shift_tokens()) absl::StrReplaceAll({{".fn.to_", ".to_"}, {".fn.net.", ".net."}}, &name);
  return name;
}

absl::Status CheckDalleVersion(const TorchFile& file, const DalleConfig& config, const std::optional<Version>& saved_by,
                               std::vector<std::string>& notes) {
  const Range of_keys = RangeOfKeys(file, config);
  if (of_keys.newest < Version{0, 9, 0}) {
    return BadInput("it was saved by ", of_keys.ToString(),
                    ", which had no token for each position of a caption's padding. Generate with the version that "
                    "trained it. Its VAE imports from its own file, and a new transformer can be trained on that.");
  }
  const std::string stamp = StampOf(file.root());
  const std::optional<Version> named = saved_by ? saved_by : Version::Parse(stamp);
  if ((!named && !stamp.empty()) || named > kNewestDalle) {
    return BadInput("it was saved by DALLE-pytorch '", named ? named->ToString() : stamp, "', and only releases up to ",
                    kNewestDalle.ToString(), " have been compared with dalle2. --saved_by=", kNewestDalle.ToString(),
                    " reads it as that version. Then compare its samples with Python's.");
  }
  // The script stamps the installed package's version, which need not be that of the code that it ran.
  const bool by_keys = !saved_by && !(named && of_keys.Holds(*named));
  const Range range = by_keys ? of_keys : Range{*named, *named};
  RETURN_IF_ERROR(CheckChanges(range, config));
  if (by_keys) {
    notes.push_back(absl::StrCat(named ? "it names version " + stamp + ", but" : "it names no version, and",
                                 " has the parameters of ", range.ToString(), ", which all compute the same for it."));
  } else if (!of_keys.Holds(*named) || (!stamp.empty() && Version::Parse(stamp) != named)) {
    notes.push_back(absl::StrCat("it is read as ", named->ToString(), ", as --saved_by says, and not as ",
                                 stamp.empty() ? of_keys.ToString() : stamp, "."));
  }
  if (config.stable() && range.oldest < Version{1, 1, 4})
    notes.emplace_back("before 1.1.4, `stable` gave the same outputs with other gradients. It trains on with today's.");
  return absl::OkStatus();
}

}  // namespace dalle2
