#include "dalle2/data/web_dataset.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/lane_source.h"

namespace dalle2 {
namespace {

// From this many shards on, a split takes whole shards, so that training reads no held-out bytes. With fewer, a shard
// is too coarse: it may be a whole class.
constexpr size_t kShardsToSplitWhole = 100;
constexpr int64_t kWindowBytes = 1 << 30;
constexpr int64_t kBytesToCount = 1 << 30;

// The seed has no part in it, so runs with different seeds hold out the same samples.
Split SplitOf(uint64_t hash, const DataConfig::Splits& splits) {
  const double place = UnitInterval(Hash(hash, "split"));
  if (place < splits.val()) return Split::kVal;
  return place < splits.val() + splits.test() ? Split::kTest : Split::kTrain;
}

class WebDataset : public Dataset {
 public:
  WebDataset(DataConfig config, const SampleSpec& spec, uint64_t seed, std::vector<Shard> shards, int64_t text_tokens)
      : config_(std::move(config)), spec_(spec), seed_(seed), shards_(std::move(shards)), text_tokens_(text_tokens) {
    whole_shards_ = shards_.size() >= kShardsToSplitWhole;
    const DataConfig::Splits& splits = config_.splits();
    if (ShardsOf(Split::kTrain).empty() || (splits.val() > 0 && ShardsOf(Split::kVal).empty()) ||
        (splits.test() > 0 && ShardsOf(Split::kTest).empty())) {
      whole_shards_ = false;
    }
  }

  absl::Status Check() const override {
    const ReadOptions options = OptionsFor(Split::kTrain);
    for (const Shard& shard : shards_) {
      RETURN_IF_ERROR(File::OpenToRead(shard.tar).status());
      RETURN_IF_ERROR(ShardEmbeddings::Open(shard, options).status());
    }
    ASSIGN_OR_RETURN(const Count count, CountSamples(Split::kTrain, 1));
    if (count.samples > 0) return absl::OkStatus();
    const std::string skipped = SkippedSummary();
    return BadInput("data.url, ", config_.url(), ", has no usable training sample. ",
                    skipped.empty() ? "Add data, or raise data.splits.train." : "Skipped: " + skipped + ".");
  }

  absl::StatusOr<Count> CountSamples(Split split, int64_t limit) const override {
    if ((split == Split::kVal && config_.splits().val() == 0) ||
        (split == Split::kTest && config_.splits().test() == 0)) {
      return Count{0, false};
    }
    std::vector<const Shard*> shards = ShardsOf(split);
    std::ranges::sort(shards, {}, &Shard::id);  // As good as at random.
    double all_bytes = 0;
    for (const Shard* shard : shards) all_bytes += static_cast<double>(shard->bytes);
    const ReadOptions options = OptionsFor(split);
    int64_t samples = 0;
    int64_t bytes = 0;
    for (const Shard* shard : shards) {
      if (bytes >= kBytesToCount && (samples > 0 || bytes >= 8 * kBytesToCount)) {
        return Count{std::min<int64_t>(limit, std::llround(samples * all_bytes / bytes)), true};
      }
      ASSIGN_OR_RETURN(const std::unique_ptr<ShardReader> reader, ShardReader::Open(*shard, options));
      for (;;) {
        ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
        if (!record) break;
        if (++samples >= limit) return Count{limit, false};
      }
      bytes += shard->bytes;
    }
    return Count{samples, false};
  }

  absl::StatusOr<std::unique_ptr<Source>> Open(const Reading& reading) const override {
    LanePlan plan = {.shards = ShardsOf(reading.split),
                     .read = OptionsFor(reading.split),
                     .seed = Hash(reading.training ? seed_ : 0, "data"),
                     .shuffle = config_.shuffle() || !reading.training,
                     .resample = config_.resample() && reading.training};
    const auto shard_count = std::ssize(plan.shards);
    if (reading.training && config_.lanes() > shard_count) {
      return BadInput("data.lanes is ", config_.lanes(), ", and there are ", shard_count,
                      " training shards. Lower it.");
    }
    const auto usual = std::clamp<int64_t>(std::bit_ceil<uint64_t>(reading.global_batch / 8), 32, 256);
    plan.lanes = reading.exactly > 0
                     ? 1
                     : static_cast<int>(std::min(config_.has_lanes() ? config_.lanes() : usual, shard_count));
    // Two windows of each lane are in memory: the one in use and the next.
    plan.window_bytes = kWindowBytes / 2 / plan.lanes;
    plan.window_samples = std::max(config_.shuffle_samples() / plan.lanes, 1);
    if (reading.exactly > 0)
      plan.window_samples = std::min(plan.window_samples, std::max<int64_t>(reading.exactly, 256));

    Reading start = reading;
    uint64_t fingerprint = 0;
    for (const Shard* shard : plan.shards) fingerprint = Hash(fingerprint, shard->id);
    if (reading.cursor.has_fingerprint() && reading.cursor.fingerprint() != fingerprint) {
      return BadInput("data.url has other training shards (", shard_count, ") than when the checkpoint was saved (",
                      reading.cursor.shards(),
                      "). Point it at the same shards, or start a new run in another --output_dir.");
    }
    start.cursor.set_fingerprint(fingerprint);
    start.cursor.set_shards(shard_count);
    return StartLaneSource(std::move(plan), config_, std::move(start));
  }

  std::string SkippedSummary() const override { return skipped_.Summary(); }

 private:
  std::vector<const Shard*> ShardsOf(Split split) const {
    std::vector<const Shard*> chosen;
    for (const Shard& shard : shards_) {
      if (!whole_shards_ || SplitOf(shard.id, config_.splits()) == split) chosen.push_back(&shard);
    }
    return chosen;
  }

  ReadOptions OptionsFor(Split split) const {
    const auto wanted = [this, split](const Shard& shard, std::string_view key) {
      return whole_shards_ || SplitOf(Hash(shard.id, key), config_.splits()) == split;
    };
    return {spec_, text_tokens_, config_.index_width(), wanted, &skipped_};
  }

  const DataConfig config_;
  const SampleSpec spec_;
  const uint64_t seed_;
  const std::vector<Shard> shards_;
  const int64_t text_tokens_;
  bool whole_shards_;
  mutable SkipLog skipped_;
};

}  // namespace

absl::Status CheckDataConfig(const DataConfig& config, const SampleSpec& spec) {
  const DataConfig::Splits& splits = config.splits();
  if (const double sum = splits.train() + splits.val() + splits.test(); std::abs(sum - 1) > 1e-6) {
    return BadInput("data.splits has train ", splits.train(), ", val ", splits.val(), " and test ", splits.test(),
                    ", which add up to ", sum, ". Set all three, so that they add up to 1.");
  }
  const DataConfig::RandomCrop& crop = config.random_crop();
  if (crop.min_scale() > crop.max_scale() || crop.min_ratio() > crop.max_ratio()) {
    return BadInput("data.random_crop has a minimum above its maximum. Swap them.");
  }
  if (config.has_random_crop() && config.fit() == DataConfig::pad) {
    return BadInput("data.fit is pad, and data.random_crop would crop all the same. Clear it with data.random_crop=");
  }
  if (spec.channels != 1 && spec.channels != 3) {
    return BadInput("decoder.unet.channels is ", spec.channels, ". Pictures are read as grey (1) or colour (3).");
  }
  if (spec.image_embed_dim == 0 && !config.image_embeddings_url().empty()) {
    return BadInput(
        "data.image_embeddings_url is set, and the U-Net takes no embedding. Set "
        "decoder.unet.image_embed_dim, or clear the URL.");
  }
  if (spec.text_embed_dim == 0 && !config.text_embeddings_url().empty()) {
    return BadInput(
        "data.text_embeddings_url is set, and the U-Net takes no text. Set "
        "decoder.unet.cond_on_text_encodings=true, or clear the URL.");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Dataset>> OpenWebDataset(const DataConfig& config, const SampleSpec& spec,
                                                        uint64_t seed) {
  RETURN_IF_ERROR(CheckDataConfig(config, spec));
  ASSIGN_OR_RETURN(std::vector<Shard> shards, ListShards(config, spec));
  int64_t text_tokens = 0;
  if (spec.text_embed_dim > 0) {
    ASSIGN_OR_RETURN(const NpyRows first, NpyRows::Open(shards[0].text_embeddings));
    text_tokens = first.shape().size() == 3 ? first.shape()[1] : 1;
  }
  return std::make_unique<WebDataset>(config, spec, seed, std::move(shards), text_tokens);
}

}  // namespace dalle2
