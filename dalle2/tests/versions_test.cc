// Files of old versions of DALLE2-pytorch, against what those versions computed with them.
// tools/peer/record_versions.py wrote testdata/versions. ci/versions runs the same tests on every version, in the
// folder $DALLE2_RECORDED_VERSIONS.

#include <cstdlib>
#include <set>

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/compat/pickled_json.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/fields.h"
#include "dalle2/conversion/import.h"
#include "dalle2/data/batch.h"
#include "dalle2/families/registry.h"
#include "dalle2/model/prior/network.h"
#include "dalle2/model/prior/prior.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/unet.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr double kTolerance = 1e-4;
constexpr int kDdimSteps = 3;

Path Folder() {
  const char* other = std::getenv("DALLE2_RECORDED_VERSIONS");  // NOLINT(concurrency-mt-unsafe)
  return other == nullptr ? "dalle2/tests/testdata/versions" : other;
}

// Such as "prior-1.1.0".
std::vector<std::string> Recorded(std::string_view ending_of_kind) {
  std::vector<std::string> names;
  const std::vector<std::string> files = ListFolder(Folder()).value();
  for (const Path file : files) {
    const std::string name = file.stem();
    if (file.extension() == ".pth" && name.substr(0, name.find('-')).ends_with(ending_of_kind)) names.push_back(name);
  }
  return names;
}

Version VersionOf(const std::string& name) { return Version::Parse(name.substr(name.find('-') + 1)).value(); }

std::string TestName(const testing::TestParamInfo<std::string>& info) {
  return absl::StrReplaceAll(info.param, {{"-", "_"}, {".", "_"}});
}

// The recorder's noise of this shape, in the order in which it is drawn.
NoiseSource Noise(const std::vector<int64_t>& shape) {
  return [shape, count = std::make_shared<int>()](std::string_view /*purpose*/, int64_t /*index*/) {
    return Pattern(absl::StrCat("noise.", shape.back(), ".", (*count)++), shape) * 2;
  };
}

at::Tensor TextEncodings(int64_t width, bool padded = true) {
  at::Tensor encodings = Pattern("text_encodings", {2, 5, width});
  if (padded) encodings[0].slice(0, 2).zero_();
  return encodings;
}

void Bind(const Network& network, const Imported& imported, const std::string& prefix) {
  for (const auto& [name, parameter] : network.Parameters())
    parameter->value = imported.in_file.at(prefix + name)().value().clone().requires_grad_();
}

// A file, as it is imported with the config that it holds.
class VersionTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    Config unused;
    expected = LoadRecording(Folder() / (GetParam() + ".safetensors"), unused).tensors;
    file = TorchFile::Open(Folder() / (GetParam() + ".pth"));
    ASSERT_OK_AND_ASSIGN(runs, ReadRuns(file, {.from = GetParam()}));
  }

  void TearDown() override {
    for (const auto& [name, tensor] : expected) EXPECT_TRUE(compared.contains(name)) << name << " was not compared.";
  }

  void Expect(const std::string& name, const at::Tensor& actual) {
    EXPECT_TRUE(Close(actual, expected.at(name), kTolerance)) << name;
    compared.insert(name);
  }

  void ExpectOutputAndGradient(const Network& network, TensorMap inputs, const std::string& name) {
    inputs["time"] = at::tensor({5, 0}, at::kLong);
    inputs["keep_image"] = inputs["keep_text"] = at::ones({2}, at::kBool);
    const at::Tensor output = network.Run(inputs, Rng(0)).at("output");
    Expect(name + "/output", output);
    (output * Pattern("output_gradient", output.sizes())).sum().backward();
    Tensors gradients;
    for (const NamedParameter& named : network.Parameters()) {
      if (const at::Tensor& gradient = named.parameter->value.grad(); gradient.defined())
        gradients.push_back(gradient.flatten());
    }
    Expect(name + "/gradient_norm", at::cat(gradients).to(at::kDouble).norm());
  }

  // It leaves the live weights in the network.
  void ExpectState(const Network& network, const TensorMap& inputs, const Imported& imported, const std::string& name,
                   int64_t steps) {
    if (expected.contains(name + "/moments")) {
      EXPECT_EQ(imported.step, steps);
      EXPECT_EQ(imported.state.at("trainer/updates").item<int64_t>(), steps);
      const auto projection = [&](const std::string& moment) {
        at::Tensor sum = at::zeros({}, at::kDouble);
        for (const auto& [key, parameter] : network.Parameters())
          sum += (imported.in_file.at(moment + key)().value() * Pattern(key, parameter->shape)).sum(at::kDouble);
        return sum;
      };
      Expect(name + "/moments", at::stack({projection("adam_m/"), projection("adam_v/")}));
      Bind(network, imported, "ema/");
      ExpectOutputAndGradient(network, inputs, name + "/ema");
    }
    Bind(network, imported, "weights/");
    ExpectOutputAndGradient(network, inputs, name);
  }

  absl::StatusOr<TorchFile> file;
  ImportedRuns runs;
  TensorMap expected;
  std::set<std::string> compared;
};

class CascadeTest : public VersionTest {};

TEST_P(CascadeTest, ComputesAndSamplesAsThatVersionDid) {
  ASSERT_EQ(runs.stages.size(), 2);
  TensorMap batch = {{keys::kImageEmbed, Pattern("image_embed", {2, 6})}, {keys::kTextEncodings, TextEncodings(7)}};
  std::map<std::string, at::Tensor> small;  // For each sampler.
  for (int64_t steps = 1; const ImportedStage& stage : runs.stages) {
    const std::string name = stage.folder.filename();
    DecoderConfig config = stage.config.decoder();
    const int64_t size = stage.config.data().image_size();
    const std::vector<int64_t> shape = {2, 3, size, size};
    const Network network = BuildUnet(config.unet());
    TensorMap inputs = batch;
    for (const char* input : {"noisy", "lowres", "self_cond"}) inputs[input] = Pattern(input, shape);
    inputs["lowres_noise_level"] = at::tensor({500, 0}, at::kLong);
    ExpectState(network, inputs, stage.imported, name, steps++);

    if (CanBeGuided(config)) config.mutable_sampler()->set_cond_scale(1.5);
    for (const std::string sampler : {"ddpm", "ddim"}) {
      const std::string result = absl::StrCat(name, "/", sampler);
      if (!expected.contains(result)) continue;
      if (sampler == "ddim") config.mutable_sampler()->set_steps(kDdimSteps);
      ASSERT_OK_AND_ASSIGN(const auto decoder, Decoder::Create(config, size, at::kCPU));
      if (config.has_upsampler()) batch[keys::kLowresImage] = small.at(sampler);
      // Python draws the noise on the small image, then the start, then that of each step.
      const NoiseSource next = Noise(shape);
      const at::Tensor on_small = config.unet().lowres_noise_cond() ? next("", 0) : at::Tensor();
      const at::Tensor start = next("", 0);
      const auto noise = [&](std::string_view purpose, int64_t) {
        return purpose == "lowres" ? on_small : next("", 0);
      };
      small[sampler] = decoder->GenerateFrom(batch, start, noise, InferWith(network));
      Expect(result, small[sampler]);
    }
  }

  const UpsamplerConfig& upsampler = runs.stages[1].config.decoder().upsampler();
  ASSERT_OK_AND_ASSIGN(const auto lowres, LowresConditioner::Create(upsampler, false, 10, at::kCPU));
  const at::Tensor image = (Pattern("image", {2, 3, 10, 10}) > 0).to(at::kFloat);
  const LowresConditioner::RandomInputs random = {.blur_sigma = at::full({2}, 0.6),
                                                  .blur_radius = at::full({2}, upsampler.blur_prob() > 0.75 ? 1 : 0)};
  Expect("unet2/lowres", lowres.ForTraining(image, random).at("lowres"));
}

INSTANTIATE_TEST_SUITE_P(Recorded, CascadeTest, testing::ValuesIn(Recorded("cascade")), TestName);

class PriorTest : public VersionTest {
 protected:
  // Self-conditioning multiplies rounding errors from step to step. So this compares each step's inputs with Python's,
  // and goes on from Python's.
  InferFn StepByStep(const Network& network, const std::string& name) {
    compared.insert(name + "/inputs");
    return [&network, steps = expected.at(name + "/inputs"), step = std::make_shared<int64_t>()](TensorMap inputs) {
      const at::Tensor recorded = steps[(*step)++];
      for (int64_t i = 0; const char* input : {"noisy", "self_cond"}) {
        const at::Tensor theirs = recorded[i++].repeat({inputs[input].size(0) / 2, 1});
        EXPECT_TRUE(Close(inputs[input], theirs, kTolerance)) << input << " of step " << *step;
        inputs[input] = theirs;
      }
      return InferWith(network)(inputs);
    };
  }
};

TEST_P(PriorTest, ComputesAndSamplesAsThatVersionDid) {
  ASSERT_EQ(runs.stages.size(), 1);
  ASSERT_OK_AND_ASSIGN(const auto prior, Prior::Create(runs.stages[0].config.prior(), at::kCPU));
  const Network network = BuildPriorNetwork(prior->config());
  const Version version = VersionOf(GetParam());
  const bool padding_was_nan = version >= Version{0, 20, 0} && version < Version{0, 23, 0};
  const TensorMap batch = {{keys::kTextEmbed, Pattern("text_embed", {2, 12})},
                           {keys::kTextEncodings, TextEncodings(12, !padding_was_nan)}};
  TensorMap inputs = batch;
  for (const char* input : {"noisy", "self_cond"}) inputs[input] = Pattern(input, {2, 12});
  ExpectState(network, inputs, runs.stages[0].imported, "prior", 3);

  PriorSamplerConfig sampler = prior->config().sampler();
  sampler.set_best_of(1);
  // Python was asked for guidance in every version. In those where dropping had no effect, neither had guidance.
  if (prior->config().text_cond_drop_prob() > 0) sampler.set_cond_scale(1.5);
  for (const std::string name : {"prior/ddpm", "prior/ddim"}) {
    if (!expected.contains(name)) continue;
    if (name.ends_with("ddim")) sampler.set_steps(kDdimSteps);
    const NoiseSource noise = Noise({2, 12});
    const InferFn infer = prior->config().net().self_cond() ? StepByStep(network, name) : InferWith(network);
    Expect(name, prior->PredictWith(batch, sampler, noise("", 0), noise, infer));
  }
}

INSTANTIATE_TEST_SUITE_P(Recorded, PriorTest, testing::ValuesIn(Recorded("prior")), TestName);

TEST(VersionsTest, ThereIsARecordingOnEachSideOfEveryChange) {
  for (const std::string kind : {"cascade", "prior"}) {
    const Path any = Folder() / (kind + "-1.15.6.pth");
    const absl::StatusOr<TorchFile> file = TorchFile::Open(any);
    ASSERT_OK_AND_ASSIGN(const ImportedRuns runs, ReadRuns(file, {.from = any}));
    const std::vector<Version> starts = MakeFamily(runs.stages[0].config)->Python().versions().starts;
    std::set<Version> uncovered(starts.begin(), starts.end());
    for (const std::string& name : Recorded(kind)) {
      const Version version = VersionOf(name);
      uncovered.erase(*std::prev(std::ranges::upper_bound(starts, version)));
    }
    for (const Version& start : uncovered) ADD_FAILURE() << "No " << kind << " is recorded from " << start.ToString();
  }
}

TEST(VersionsTest, ARecipeOfUpsamplersStartsAtTheSecondUnet) {
  const Path from = Folder() / "cascade-1.15.6.pth";
  const absl::StatusOr<TorchFile> file = TorchFile::Open(from);
  Recipe recipe = ReadRuns(file, {.from = from}).value().recipe.value();
  *recipe.mutable_stage(0)->mutable_config() = recipe.stage(1).config();
  const Path config = NewFolder() / "upsamplers.textproto";
  Put(config, PrintText(recipe));
  // The file has no third U-Net for the second stage.
  ASSERT_OK_AND_ASSIGN(const ImportedRuns runs, ReadRuns(file, {.from = from, .config = config}));
  ASSERT_EQ(runs.stages.size(), 1);
  EXPECT_TRUE(at::equal(runs.stages[0].imported.in_file.at("weights/to_out.weight")().value(),
                        file->Tensor(file->root()["model"]["unets.1.to_out.weight"]).value()));
}

// The same file without its stamp, as people pass weights on.
class UnstampedTest : public testing::Test {
 protected:
  absl::StatusOr<ImportedRuns> Read(const std::string& name, ImportOptions options = {}) {
    const TorchFile stamped = TorchFile::Open(Folder() / (name + ".pth")).value();
    TensorMap weights;
    for (const auto& [key, value] : stamped.root()["model"].entries)
      weights[key->text] = stamped.Tensor(*value).value();
    options.from = root / "bare.safetensors";
    options.config = root / "config.json";
    RETURN_IF_ERROR(WriteSafetensors(options.from, weights));
    Put(options.config, ConfigAsJson(stamped.root()["config"]).value().dump());
    file = TorchFile::Open(options.from);
    return ReadRuns(file, options);
  }

  static void ExpectAsStamped(const ImportedRuns& runs, const std::string& name) {
    const absl::StatusOr<TorchFile> stamped = TorchFile::Open(Folder() / (name + ".pth"));
    const Config config = ReadRuns(stamped, {.from = name}).value().stages.back().config;
    for (const Difference& difference : Differences(config, runs.stages.back().config))
      ADD_FAILURE() << difference.Describe();
  }

  const Path root = NewFolder();
  absl::StatusOr<TorchFile> file;
};

TEST_F(UnstampedTest, KeysThatLeaveTheMathematicsOpenAskForTheFlag) {
  const absl::Status status = Read("prior-1.1.0").status();
  EXPECT_THAT(status, IsBadInput("from 0.23.2 to before 1.9.0"));
  EXPECT_THAT(status, IsBadInput("prior.net.cosine_sim"));
  EXPECT_THAT(status, IsBadInput("likely --saved_by=1.1.0"));
  EXPECT_THAT(Read("cascade-1.2.2").status(), IsBadInput("decoder.unet.linear_attn_values"));

  ASSERT_OK_AND_ASSIGN(const ImportedRuns runs, Read("cascade-1.2.2", {.saved_by = Version{1, 2, 2}}));
  ExpectAsStamped(runs, "cascade-1.2.2");
  EXPECT_THAT(Read("cascade-1.2.2", {.saved_by = Version{1, 15, 6}}).status(),
              IsBadInput("read as DALLE2-pytorch 1.15.6"));
  EXPECT_THAT(Read("cascade-1.2.2", {.saved_by = Version{0, 9, 0}}).status(), IsBadInput("only 0.15.4 to 1.15.6"));
}

TEST_F(UnstampedTest, KeysThatSettleItNeedNoFlag) {
  for (const std::string name : {"cascade-0.15.4", "prior-0.15.4", "cascade-1.15.6", "prior-1.15.6"}) {
    ASSERT_OK_AND_ASSIGN(const ImportedRuns runs, Read(name));
    ExpectAsStamped(runs, name);
    EXPECT_THAT(runs.stages[0].imported.notes[0], testing::HasSubstr("it names no version"));
  }
}

TEST(VersionsTest, AnOldJsonGetsTheOldDefaultSchedule) {
  // It names none. DecoderConfig's default was "cosine" up to 1.0.1, and None from 1.0.3.
  const Path config = "dalle2/tests/testdata/python/cascade.json";
  for (const auto& [version, schedule] :
       {std::pair{Version{1, 0, 1}, DiffusionConfig::cosine}, {Version{1, 0, 3}, DiffusionConfig::linear}}) {
    ASSERT_OK_AND_ASSIGN(const Recipe recipe, RecipeAsOf(version, config, {}));
    EXPECT_EQ(recipe.stage(1).config().decoder().diffusion().beta_schedule(), schedule);
  }
}

TEST_F(UnstampedTest, AWrongConfigIsBlamedAndNotTheVersion) {
  EXPECT_THAT(Read("cascade-1.1.0", {.overrides = {"decoder.unet.cond_dim=8"}}).status(),
              IsBadInput("and the config makes it"));
}

}  // namespace
}  // namespace dalle2
