#include "dalle2/encoders/open_data.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/data/shapes.h"
#include "dalle2/encoders/stored_outputs.h"

namespace dalle2 {

namespace {

absl::StatusOr<Collection> OpenTogether(const DataConfig& data, const SampleSpec& spec, Communicator& group) {
  if (group.size() == 1) return Collection::Open(data, spec);
  const auto catalog = std::make_shared<Catalog>();
  absl::StatusOr<Collection> collection;
  RETURN_IF_ERROR(LongWorkOnRankZero(group, [&] {
    catalog->StartKeepingContents();
    collection = Collection::Open(data, spec, catalog);
    return collection.status();
  }));
  const std::string answers = Broadcast(group, catalog->StopAndSerialize());
  if (group.rank() == 0) return collection;
  catalog->Merge(answers);
  return Collection::Open(data, spec, catalog);
}

// Nothing if the data does not say.
std::optional<FrozenModel> MakerOf(const Collection& collection, std::string_view kind) {
  const std::vector<FrozenModel> makers = collection.layouts[0]->Frozen();
  const auto found = std::ranges::find(makers, kind, &FrozenModel::kind);
  return found == makers.end() ? std::nullopt : std::optional(*found);
}

// T5 is read only if that is needed to identify it, or for what the folder lacks. It is then freed at once.
absl::Status SettleStoredText(const Family& family, EncoderConfig encoder, OpenedData& opened) {
  const SampleSpec& spec = opened.encoders.spec;
  at::Tensor& empty = opened.encoders.empty_text_encoding;
  if (spec.empty_text_encoding) {
    ASSIGN_OR_RETURN(empty, ReadEmptyCaption(*opened.collection.context, spec.text_encoding_dim));
  }
  const bool lacks_empty = spec.empty_text_encoding && !empty.defined();
  if (encoder.t5().empty() && lacks_empty) {
    return BadInput("the model needs T5's encoding of the empty caption, and data.text_embeddings_url has no ",
                    kEmptyCaptionFile, ". Run `dalle2 embed` again, which adds it, or set encoder.t5.");
  }
  const std::optional<FrozenModel> maker = MakerOf(opened.collection, "T5");
  if (maker && maker->lowercase() != encoder.t5_lowercase()) {
    return BadInput("the stored encodings were made with encoder.t5_lowercase=", maker->lowercase() ? "true" : "false",
                    ". Set the same, or run `dalle2 embed` with this config and a new --out.");
  }
  const int64_t stored_tokens = opened.collection.layouts[0]->read_plan().text_tokens;
  LOG_IF(WARNING, maker && stored_tokens != family.Inputs().t5_tokens)
      << "the stored encodings were cut to " << stored_tokens << " tokens, and the model's max_text_len is "
      << family.Inputs().t5_tokens << ", so training reads a long caption otherwise than sampling does. Set the same, "
      << "or run `dalle2 embed` with this config and a new --out.";
  if (encoder.t5().empty() || (!lacks_empty && maker && IsRecordedModel(encoder.t5(), *maker))) return absl::OkStatus();
  LOG(INFO) << "encoder.t5 is read once, to compare it with what is stored.";
  encoder.clear_vae();
  ASSIGN_OR_RETURN(const Encoders loaded, Encoders::Load(family, encoder, "", spec));
  if (lacks_empty) empty = loaded.empty_text_encoding;
  opened.frozen.insert(opened.frozen.begin(), loaded.identity.begin(), loaded.identity.end());
  return absl::OkStatus();
}

// The VAE is kept only to decode what the run generates. Otherwise it is read only if that is needed to identify it.
absl::Status SettleStoredLatents(const Family& family, const EncoderConfig& encoder, const Path& run_folder,
                                 OpenedData& opened) {
  const std::optional<FrozenModel> maker = MakerOf(opened.collection, "VAE");
  if (!maker) return BadInput("data.latents_url does not say which VAE made it. Run `dalle2 embed` with a new --out.");
  const DataConfig::Buckets& buckets = family.config().data().buckets();
  LOG_IF(WARNING, buckets.has_max_extra_crop() && buckets.max_extra_crop() > 0)
      << "data.buckets.max_extra_crop has no effect, since a stored latent fits only its image's nearest bucket.";
  const bool decodes = GeneratesWhileTraining(family.config());
  if (!decodes && (encoder.vae().empty() || IsRecordedModel(encoder.vae(), *maker))) return absl::OkStatus();
  const std::string& name = encoder.vae().empty() ? maker->source() : encoder.vae();
  const absl::StatusOr<std::shared_ptr<const FrozenVae>> vae = FrozenVae::Load(name, run_folder, encoder);
  if (!vae.ok() && decodes) {
    return absl::Status(vae.status().code(),
                        absl::StrCat(vae.status().message(),
                                     " With stored latents, only grids and metrics need the VAE, and grid.pictures=0 "
                                     "turns the grids off."));
  }
  RETURN_IF_ERROR(vae.status());
  opened.frozen.push_back((*vae)->identity());
  if (decodes) opened.encoders.vae = *vae;
  return absl::OkStatus();
}

}  // namespace

bool IsBuiltInData(std::string_view url) { return url == kShapesUrl || url == kMixedShapesUrl; }

absl::Status PrepareData(const Config& config, const Path& run_folder) {
  return IsBuiltInData(config.data().url())
             ? WriteShapes(run_folder / "data", /*with_embeddings=*/config.encoder().clip().empty(),
                           /*mixed=*/config.data().url() == kMixedShapesUrl)
             : absl::OkStatus();
}

absl::StatusOr<OpenedData> OpenData(const Family& family, const EncoderConfig& encoder, const SampleSpec& spec,
                                    const Path& run_folder, Communicator& group) {
  DataConfig data = family.config().data();
  const bool text_is_stored = family.Inputs().t5 && spec.text_encoding_dim > 0 && StoresText(data);
  const bool latents_are_stored = spec.latent_channels > 0 && StoresLatents(data);
  EncoderConfig running = encoder;
  if (text_is_stored) running.clear_t5();
  if (latents_are_stored) running.clear_vae();
  absl::StatusOr<Encoders> encoders = Encoders::Load(family, running, run_folder, spec);
  RETURN_IF_ERROR(AllReduceStatus(group, encoders.status()));
  OpenedData opened = {.encoders = *std::move(encoders)};
  opened.frozen = opened.encoders.identity;
  if (IsBuiltInData(data.url())) data.set_url(run_folder / "data");
  ASSIGN_OR_RETURN(opened.collection, OpenTogether(data, opened.encoders.spec, group));
  if (text_is_stored) RETURN_IF_ERROR(SettleStoredText(family, encoder, opened));
  if (latents_are_stored) RETURN_IF_ERROR(SettleStoredLatents(family, encoder, run_folder, opened));
  for (const std::unique_ptr<Layout>& layout : opened.collection.layouts) {
    const int64_t vaes = std::ranges::count(layout->Frozen(), "VAE", &FrozenModel::kind);
    const bool has_tokens = vaes > (latents_are_stored ? 1 : 0);
    if (const bool wants_tokens = spec.embed_is_tokens && spec.image_embed_dim > 0; has_tokens != wants_tokens) {
      return BadInput(
          wants_tokens
              ? "data.image_embeddings_url holds no tokens of a VAE. Write them with `dalle2 embed`, or clear it."
              : "the stored image embeddings are the tokens of a VAE. Give data.image_embeddings_url those of a CLIP.");
    }
    const char* stored =
        latents_are_stored ? "stored latents or embeddings were made by" : "stored embeddings were made by";
    RETURN_IF_ERROR(MergeFrozen(layout->Frozen(), stored, "the run has", opened.frozen));
  }
  if (spec.empty_text_encoding && !opened.encoders.empty_text_encoding.defined())
    return BadInput("the model needs T5's encoding of the empty caption. Set encoder.t5.");
  return opened;
}

}  // namespace dalle2
