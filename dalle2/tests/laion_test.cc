// A hub on loopback with the layout of LAION's. tools/peer/record_laion.py had DALLE2-pytorch 1.1.0 write its small
// models, and sample from them with the noise of our --seed=5.

#include <openssl/sha.h>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "dalle2/compat/clip_files.h"
#include "dalle2/compat/torch_writer.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/conversion/laion_config.h"
#include "dalle2/conversion/laion_files.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr std::string_view kPrior = "laion/DALLE2-PyTorch/prior/latest.pth";
constexpr std::string_view kPriorConfig = "laion/DALLE2-PyTorch/prior/prior_config.json";
constexpr std::string_view kDecoder = "laion/DALLE2-PyTorch/decoder/v1.0.2/latest.pth";
constexpr std::string_view kUpsampler = "Veldrovive/upsamplers/working/latest.pth";
constexpr std::string_view kUpsamplerConfig = "Veldrovive/upsamplers/working/decoder_config.json";
constexpr std::string_view kDecoderUrl =
    "https://huggingface.co/laion/DALLE2-PyTorch/resolve/main/decoder/v1.0.2/latest.pth";

Path Recorded(std::string_view name) { return Path("dalle2/tests/testdata/laion/hub") / name; }

Json Local(const Path& path) { return {{"load_type", "local"}, {"path", path.string()}}; }

std::string Sha256(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, 0);
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), reinterpret_cast<uint8_t*>(digest.data()));
  return absl::BytesToHexString(digest);
}

class LaionTest : public testing::Test {
 protected:
  LaionTest() {
    for (const std::string model : {"laion/DALLE2-PyTorch", "Veldrovive/upsamplers"}) Serve(model, Recorded(model));
    Serve(HubModelOf("ViT-L/14"), TinyClip());
  }

  // As the hub does, it lists one folder at a time.
  void Serve(const std::string& model, const Path& folder) {
    server.Put("/api/models/" + model, R"({"sha": "c0ffee"})");
    std::map<std::string, Json> listings;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.is_directory()) continue;
      const Path name = entry.path().lexically_relative(folder);
      const std::string bytes = Contents(entry.path());
      server.Put(absl::StrCat("/", model, "/resolve/main/", name.string()), bytes);
      listings[("main" / name).parent_path()].push_back(
          {{"type", "file"}, {"path", name.string()}, {"size", bytes.size()}, {"lfs", {{"oid", Sha256(bytes)}}}});
    }
    for (const auto& [place, listing] : listings)
      server.Put(absl::StrCat("/api/models/", model, "/tree/", place), listing.dump());
  }

  Hub hub(bool offline = false) const { return {server.url(), root / "cache", "secret", offline}; }
  std::string In(const std::string& name) const { return root / name; }

  Finished Run(const std::string& command, const Arguments& arguments) const {
    return Execute(command, arguments,
                   {{"HF_ENDPOINT", server.url()}, {"HF_HUB_CACHE", hub().cache}, {"HF_TOKEN", hub().token}});
  }

  Finished Import(const Json& config, const Arguments& more = {}) const {
    Put(root / "inference.json", config.dump());
    return Run("convert", Arguments{"import", "--from=" + In("inference.json"), "--out=" + In("laion")} + more);
  }

  at::Tensor Sample(const std::string& checkpoints) const {
    const std::string out = NewFolder() / "out.npy";
    EXPECT_THAT(Run("sample", {"--checkpoint=" + checkpoints, "--prompt=a red circle", "--prompt=two dogs", "--seed=5",
                               "--out=" + out}),
                Ends(0, ""));
    return LoadNpy(out);
  }

  static at::Tensor Original(const std::string& name) {
    Config unused;
    return LoadRecording("dalle2/tests/testdata/laion/samples.safetensors", unused).tensors.at(name);
  }

  int64_t RequestsFor(std::string_view text) const {
    return std::ranges::count_if(server.requests(),
                                 [&](const std::string& one) { return absl::StrContains(one, text); });
  }

  WebServer server;
  const Path root = NewFolder();
};

TEST_F(LaionTest, TheNameGivesTheOriginalsImagesAndThenFineTunes) {
  const Finished imported = Run("convert", {"import", "--from=laion/DALLE2-PyTorch", "--out=" + In("laion")});
  ASSERT_THAT(imported, Ends(0, "It is read as 1.1.0, which the other files name"));
  EXPECT_THAT(imported.output, HasSubstr("--saved_by"));
  EXPECT_TRUE(Close(Sample(In("laion")), Original("unet2"), 1e-4));
  EXPECT_TRUE(Close(Sample(In("laion/prior")), Original("prior"), 1e-4));
  EXPECT_TRUE(Close(Sample(In("laion/prior,") + In("laion/unet1")), Original("unet1"), 1e-4));
  EXPECT_THAT(server.requests(), Each(HasSubstr("Authorization: Bearer secret")));

  // The authors' data and trackers are in each of the three configs.
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root / "laion")) {
    if (entry.is_directory()) continue;
    EXPECT_THAT(Contents(entry.path()), AllOf(Not(HasSubstr("authors")), Not(HasSubstr("pipe:")))) << entry.path();
  }
  EXPECT_THAT(Run("train", {"--output_dir=" + In("laion"), "--stage=unet1"}), Ends(2, "data.url is not set"));

  const ShardSet data(3, 7);
  const Arguments tuning = {"data.url=" + data.data().string(), "train.steps=2", "grid.pictures=0"};
  const TensorMap before = SavedState(root / "laion/unet1");
  ASSERT_THAT(Run("train", tuning + Arguments{"--config=" + In("laion/unet1/resolved_config.textproto"),
                                              "--output_dir=" + In("tuned"), "train.init_from=" + In("laion/unet1")}),
              Ends(0, ""));
  EXPECT_FALSE(at::allclose(Sample(In("laion,") + In("tuned")), Original("unet2"), 1e-2, 1e-2));
  ASSERT_THAT(Run("train", tuning + Arguments{"--output_dir=" + In("laion"), "--stage=unet1"}), Ends(0, ""));
  // The file has no optimizer state, so both ways take the same two steps.
  const TensorMap after = SavedState(root / "laion/unet1");
  const TensorMap tuned = SavedState(root / "tuned");
  const std::string name = "weights/to_out.weight";
  EXPECT_TRUE(at::equal(after.at(name), tuned.at(name)));
  EXPECT_NEAR((after.at(name) - before.at(name)).abs().max().item<double>(), 2e-3, 2e-4);  // Twice the config's rate.
  // The other two stages train as well.
  ASSERT_THAT(Run("train", tuning + Arguments{"--output_dir=" + In("laion")}), Ends(0, ""));
  for (const auto* stage : {"prior", "unet2"}) EXPECT_TRUE(Exists(root / "laion" / stage / "checkpoints/step_2"));

  const size_t requests = server.requests().size();
  EXPECT_THAT(Run("convert", {"import", "--from=laion/DALLE2-PyTorch", "--out=" + In("laion")}),
              Ends(2, "already holds a run"));
  EXPECT_THAT(Run("convert", {"import", "--from=laion/DALLE2-PyTorch", "--out=" + In("again"), "encoder.offline=true"}),
              Ends(0, ""));
  EXPECT_EQ(server.requests().size(), requests);
}

TEST_F(LaionTest, AnInferenceConfigChoosesTheFilesAndTheSampling) {
  Put(root / "models/new_decoder.pth", Contents(Recorded(kDecoder)));
  server.Put("/elsewhere/latest.pth", Contents(Recorded(kUpsampler)));
  const Json upsampler = {
      {"unet_numbers", {2}},
      {"default_sample_timesteps", {3}},
      {"default_cond_scale", {2}},
      {"load_model_from", {{"load_type", "url"}, {"path", server.url() + "/elsewhere/latest.pth"}}},
      {"load_config_from",
       {{"load_type", "url"},
        {"path", "https://huggingface.co/Veldrovive/upsamplers/raw/main/working/decoder_config.json"}}}};
  const Json decoder = {{"unet_numbers", {1}},
                        {"default_cond_scale", {2.5}},
                        {"default_sample_timesteps", {5}},
                        {"load_model_from",
                         {{"load_type", "url"},
                          {"path", kDecoderUrl},
                          {"cache_dir", In("models")},
                          {"filename_override", "new_decoder.pth"}}}};
  const Json prior = {{"default_sample_timesteps", 4},
                      {"default_cond_scale", 2},
                      {"load_model_from", Local(Recorded(kPrior))},
                      {"load_config_from", Local(Recorded(kPriorConfig))}};
  const Finished imported = Import({{"decoder", {{"unet_sources", {upsampler, decoder}}}},
                                    {"prior", prior},
                                    {"clip", {{"make", "openai"}, {"model", "ViT-L/14"}}},
                                    {"devices", "cuda:0"}});
  ASSERT_THAT(imported, Ends(0, "devices has no effect"));
  // The original takes guidance for these two as well, and computes the same as without it.
  EXPECT_THAT(imported.output, AllOf(HasSubstr("prior.sampler.cond_scale has no effect"),
                                     HasSubstr("default_cond_scale has no effect on unet2")));
  EXPECT_EQ(RequestsFor("resolve/main/decoder"), 0);
  EXPECT_TRUE(Close(Sample(In("laion")), Original("fewer_steps"), 1e-4));
}

TEST_F(LaionTest, AFileOfBothUnetsWithNoStampNeedsItsVersion) {
  ASSERT_OK_AND_ASSIGN(const TorchFile stamped, TorchFile::Open(Recorded(kDecoder)));
  ASSERT_OK_AND_ASSIGN(TensorMap weights, WeightsIn(stamped, stamped.root()["model"]));
  weights.merge(ReadWeightsFile(Recorded(kUpsampler)).value());
  ASSERT_OK(WriteTorchFile(root / "both.pth", Json::object(), "model", weights));
  Json training = Json::parse(Contents(Recorded(kUpsamplerConfig)));
  training["decoder"]["unets"][0].update(Json::parse(R"({"text_embed_dim": 8, "cond_on_text_encodings": true,
      "dim_mults": [1, 2], "sparse_attn": true, "memory_efficient": true, "self_attn": [false, true]})"));
  Put(root / "both.json", training.dump());

  const Json both = {{"unet_numbers", {1, 2}},
                     {"default_cond_scale", {1.7, 1}},
                     {"load_model_from", Local(root / "both.pth")},
                     {"load_config_from", Local(root / "both.json")}};
  Json config = {
      {"decoder", {{"unet_sources", {both}}}},
      {"prior", {{"load_model_from", Local(Recorded(kPrior))}, {"load_config_from", Local(Recorded(kPriorConfig))}}}};
  EXPECT_THAT(Import(config), Ends(2, "It is likely --saved_by=1.1.0"));
  EXPECT_FALSE(Exists(root / "laion"));
  ASSERT_THAT(Import(config, {"--saved_by=1.1.0"}), Ends(0, ""));
  EXPECT_TRUE(Close(Sample(In("laion")), Original("unet2"), 1e-4));

  // The first U-Net of such a file may be left for another source's.
  ASSERT_OK(RemoveTree(root / "laion"));
  Json& sources = config["decoder"]["unet_sources"];
  sources[0].update({{"unet_numbers", {2}}, {"default_cond_scale", {1}}});
  sources.push_back(
      {{"unet_numbers", {1}}, {"default_cond_scale", {1.7}}, {"load_model_from", Local(Recorded(kDecoder))}});
  ASSERT_THAT(Import(config), Ends(0, ""));
  EXPECT_TRUE(Close(Sample(In("laion")), Original("unet2"), 1e-4));
}

TEST_F(LaionTest, SourcesThatDoNotFitAreRefusedAndNothingIsWritten) {
  const auto import = [&](const Json& sources) { return Import({{"decoder", {{"unet_sources", sources}}}}); };
  const Json decoder = {{"unet_numbers", {1}}, {"load_model_from", Local(Recorded(kDecoder))}};
  Json upsampler = {{"unet_numbers", {2}}, {"load_model_from", Local(Recorded(kUpsampler))}};
  EXPECT_THAT(import({decoder, upsampler}), Ends(2, "decoder.unet_sources[1].load_config_from"));
  upsampler["load_config_from"] = Local(Recorded(kPriorConfig));
  EXPECT_THAT(import({decoder, upsampler}), Ends(2, "is not the training config of a decoder"));

  Json training = Json::parse(Contents(Recorded(kUpsamplerConfig)));
  training["decoder"]["image_sizes"] = {4, 16};
  Put(root / "other_size.json", training.dump());
  upsampler["load_config_from"] = Local(root / "other_size.json");
  EXPECT_THAT(import({decoder, upsampler}), Ends(2, "unet1 generates 8 pixels, and unet2 enlarges 4"));
  upsampler["unet_numbers"] = {1};
  EXPECT_THAT(import(Json::array({upsampler})), Ends(2, "has no weights for unet1"));

  Json too_many = decoder;
  too_many["unet_numbers"] = {1, 2};
  EXPECT_THAT(import(Json::array({too_many})), Ends(2, "this config's U-Nets end at 1"));
  EXPECT_FALSE(Exists(root / "laion"));
}

TEST_F(LaionTest, ADownloadFromTheHubResumesAndStaysInItsCache) {
  const LaionFile file = {.url = Url::Parse(kDecoderUrl).value()};
  EXPECT_THAT(LaionFiles(hub(/*offline=*/true)).Fetch(file), IsBadInput("the hub is set to offline"));
  const std::string bytes = Contents(Recorded(kDecoder));
  const Path model = hub().cache / "models--laion--DALLE2-PyTorch";
  Put(model / "blobs" / (Sha256(bytes) + ".incomplete"), bytes.substr(0, 1000));
  Put(model / "refs/main", "0dec0de");  // A commit that does not have the file yet.
  ASSERT_OK_AND_ASSIGN(const Path path, LaionFiles(hub()).Fetch(file));
  EXPECT_EQ(path, model / "snapshots/c0ffee/decoder/v1.0.2/latest.pth");
  EXPECT_TRUE(Contents(path) == bytes);
  EXPECT_EQ(RequestsFor("bytes=1000-"), 1);
  EXPECT_EQ(LaionFiles(hub(/*offline=*/true)).Fetch(file).value(), path);

  const LaionFile misspelt = {.url = file.url.parent() / "lastest.pth"};
  EXPECT_THAT(LaionFiles(hub()).Fetch(misspelt), IsBadInput("lastest.pth: the hub has no such file"));
}

TEST_F(LaionTest, ATagOnTheHubHasItsOwnCommit) {
  const Json listing = {{{"type", "file"}, {"path", "a b.pth"}, {"size", 3}, {"lfs", {{"oid", Sha256("old")}}}}};
  server.Put("/api/models/laion/DALLE2-PyTorch/revision/v1", R"({"sha": "decade"})");
  server.Put("/api/models/laion/DALLE2-PyTorch/tree/v1", listing.dump());
  server.Put("/laion/DALLE2-PyTorch/resolve/v1/a%20b.pth", "old");
  const Url url = Url::Parse("https://huggingface.co/laion/DALLE2-PyTorch/resolve/v1/a%20b.pth?download=true").value();
  ASSERT_OK_AND_ASSIGN(const Path path, LaionFiles(hub()).Fetch({.url = url}));
  EXPECT_EQ(path, hub().cache / "models--laion--DALLE2-PyTorch/snapshots/decade/a b.pth");
  EXPECT_EQ(Contents(path), "old");
}

TEST_F(LaionTest, ACopyOfAnotherFileIsNeitherUsedNorReplaced) {
  const LaionFile on_hub = {.url = Url::Parse(kDecoderUrl).value(), .copy = root / "models/decoder.pth"};
  std::string damaged = Contents(Recorded(kDecoder));
  damaged[5000] ^= 1;
  Put(on_hub.copy, damaged);
  EXPECT_EQ(LaionFiles(hub(/*offline=*/true)).Fetch(on_hub).value(), on_hub.copy);  // Nothing can tell.
  EXPECT_TRUE(Contents(LaionFiles(hub()).Fetch(on_hub).value()) == Contents(Recorded(kDecoder)));
  EXPECT_TRUE(Contents(on_hub.copy) == damaged);

  server.Put("/one/latest.pth", "first");
  server.Put("/one/checksum", "1");
  const LaionFile file = {.url = Url::Parse(server.url() + "/one/latest.pth").value(),
                          .checksum = Url::Parse(server.url() + "/one/checksum").value(),
                          .copy = root / "models/latest.pth"};
  EXPECT_EQ(Contents(LaionFiles(hub()).Fetch(file).value()), "first");
  EXPECT_THAT(ListFolder(root / "models").value(), ElementsAre("decoder.pth")) << "The config chose where to write.";
  // As dalle2-laion leaves them.
  Put(file.copy, "first");
  Put(root / "models/latest.pth.checksum", "1");
  EXPECT_EQ(LaionFiles(hub()).Fetch(file).value(), file.copy);
  EXPECT_EQ(RequestsFor("/one/latest.pth"), 1);
  Path temporary;
  {
    // Two URLs that end alike have the same place in cache_dir.
    LaionFiles files(hub());
    ASSERT_OK(files.Fetch(file));
    server.Put("/two/latest.pth", "other");
    temporary = files.Fetch({.url = Url::Parse(server.url() + "/two/latest.pth").value(), .copy = file.copy}).value();
    EXPECT_EQ(Contents(temporary), "other");
  }
  EXPECT_FALSE(Exists(temporary));
  server.Put("/one/latest.pth", "second");
  server.Put("/one/checksum", "2");
  EXPECT_EQ(Contents(LaionFiles(hub()).Fetch(file).value()), "second");
  EXPECT_EQ(Contents(file.copy), "first");
}

TEST(LaionConfigTest, EachKeyIsUsedNotedOrRefused) {
  const std::string valid = R"({"decoder": {"unet_sources": [{"unet_numbers": [1], "default_cond_scale": [2],
      "load_model_from": {"load_type": "url", "path": "http://127.0.0.1/a.pth?x=1", "cache_dir": "models"},
      "load_config_from": {"load_type": "local", "path": "a.json", "cache_dir": "models"}}]},
      "clip": {"make": "openai", "model": "ViT-B/32"}, "load_on_cpu": true, "strict_loading": false})";
  std::vector<std::string> notes;
  ASSERT_OK_AND_ASSIGN(const LaionConfig config, LaionConfig::Parse(valid, notes));
  EXPECT_EQ(config.sources[0].model.copy, "models/a.pth");
  EXPECT_EQ(config.clip, "ViT-B/32");
  EXPECT_THAT(notes, ElementsAre(HasSubstr("load_config_from.cache_dir has no effect"),
                                 HasSubstr("load_on_cpu has no effect"), HasSubstr("strict_loading has no effect")));

  const auto with = [&](std::string_view old, std::string_view replacement) {
    return LaionConfig::Parse(absl::StrReplaceAll(valid, {{old, replacement}}), notes).status();
  };
  EXPECT_THAT(with("default_cond_scale", "default_cond_scales"),
              IsBadInput("unknown key decoder.unet_sources[0].default_cond_scales"));
  EXPECT_THAT(with("[2]", "[2, 3]"), IsBadInput("a value for each of unet_numbers"));
  EXPECT_THAT(with("[2]", R"(["much"])"), IsBadInput("default_cond_scale must be a number"));
  EXPECT_THAT(with("[1]", "[2]"), IsBadInput("must count from 1"));
  EXPECT_THAT(with("[1]", "1"), IsBadInput("unet_numbers must list"));
  EXPECT_THAT(with(R"("local")", R"("wandb")"), IsBadInput("load_type must be local or url"));
  EXPECT_THAT(with("http://127.0.0.1/a.pth", "pipe:cat a.pth"), IsBadInput("path must be a URL that starts with"));
  EXPECT_THAT(with("openai", "x-clip"), IsBadInput("clip.make must be"));
  EXPECT_THAT(with("unet_sources", "unets"), IsBadInput("A training config goes in --config"));
}

}  // namespace
}  // namespace dalle2
