// The block-by-block executor, on flat buffers and over Gloo, against plain autograd on the whole batch.

#include "dalle2/distributed/parallel/executor.h"

#include <thread>

#include "dalle2/config/fields.h"
#include "dalle2/distributed/comm/c10d_group.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/unet.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

constexpr int64_t kBatch = 6;

// Between them these recordings' configs switch the options that change the list of blocks.
constexpr std::array kCases = {"efficient_text", "other_convolutions", "self_conditioned", "unconditional"};

struct Model {
  explicit Model(const std::string& name) {
    DecoderConfig config;
    LoadRecording("dalle2/model/unet/testdata/" + name + ".safetensors", config);
    decoder = Decoder::Create(config, 8, at::kCPU).value();
    network = BuildUnet(decoder->config().unet());
    batch = {{"image", Pattern("image", {kBatch, config.unet().channels(), 8, 8}).abs()},
             {"image_embed", Pattern("embed", {kBatch, 6})},
             {"text_encodings", Pattern("text", {kBatch, 5, 7})}};
  }

  Objective::Example Example(int64_t begin, int64_t end) const {
    const auto infer = [this](const TensorMap& inputs) { return Infer(network, inputs, Rng(0), {}); };
    return decoder->Prepare(SliceBatch(batch, begin, end), Rng(1).ForSamples(begin, end - begin), 1, infer);
  }

  std::unique_ptr<Decoder> decoder;
  Network network;
  TensorMap batch;
};

TensorMap PlainGradients(const std::string& name) {
  const Model model(name);
  BindPatternWeights(model.network.Parameters());
  const Objective::Example example = model.Example(0, kBatch);
  model.decoder->Loss(model.network.Run(example.inputs, Rng(0)), example.targets).mean().backward();
  TensorMap gradients;
  for (const NamedParameter& named : model.network.Parameters()) gradients[named.name] = named.parameter->value.grad();
  return gradients;
}

TensorMap ExecutorGradients(const Model& model, Communicator& group, int64_t micro_batch, bool recompute) {
  const Mesh mesh = Mesh::Create(group, {.data = group.size()});
  const BlockRange all = {0, model.network.blocks().size()};
  StateMemory memory(at::kCPU);
  ParameterStore store(PlanBuckets(model.network, all, /*bucket_bytes=*/50000, 1), mesh, {}, at::kCPU, memory);
  for (const Piece& piece : store.PiecesOf(store.masters(), ""))
    piece.values.copy_(PatternWeight(piece.name, piece.shape).flatten());
  Executor executor(model.network, all, mesh.pipeline, store, {.recompute = recompute});
  const int64_t first = group.rank() * kBatch / group.size();
  const int64_t last = first + kBatch / group.size();
  std::vector<Executor::Work> works;
  for (int64_t begin = first; begin < last; begin += micro_batch) {
    const Objective::Example example = model.Example(begin, std::min(begin + micro_batch, last));
    works.push_back({example.inputs, Rng(0), [&model, example](const TensorMap& outputs) {
                       return model.decoder->Loss(outputs, example.targets).sum() / kBatch;
                     }});
  }
  for (int step = 0; step < 2; ++step) {  // The second must not add to the first.
    executor.Accumulate(static_cast<int>(works.size()), [&](int index) { return works[index]; });
    store.WaitForGradients();
  }
  TensorMap gradients;
  for (const Piece& piece : store.PiecesOf(store.gradients(), ""))
    gradients[piece.name] = piece.values.view(piece.shape);
  return gradients;
}

class ExecutorTest : public testing::TestWithParam<std::tuple<const char*, int, bool>> {};

TEST_P(ExecutorTest, EqualsPlainAutograd) {
  at::set_num_threads(1);
  const auto& [name, ranks, recompute] = GetParam();
  const Listener listener = Listen("127.0.0.1", 0).value();
  std::vector<TensorMap> results(ranks);
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] {
        const World world = {
            .rank = rank, .size = ranks, .master_port = listener.port, .master_socket = listener.socket};
        const std::unique_ptr<Communicator> group = Connect(world, std::chrono::seconds(60)).value();
        results[rank] = ExecutorGradients(Model(name), *group, recompute ? 2 : kBatch, recompute);
        group->Close();
      });
    }
  }
  for (const auto& [parameter, expected] : PlainGradients(name)) {
    EXPECT_TRUE(Close(results[0].at(parameter), expected, 1e-4, 1e-3)) << parameter;
    EXPECT_TRUE(at::equal(results[0].at(parameter), results.back().at(parameter))) << parameter;
  }
}

INSTANTIATE_TEST_SUITE_P(Decoder, ExecutorTest,
                         testing::Combine(testing::ValuesIn(kCases), testing::Values(1, 2, 3), testing::Bool()));

// Writes down when messages start and when they are waited for.
class Diary : public Communicator {
 public:
  explicit Diary(std::string& events) : events_(events) {}
  int rank() const override { return 0; }
  int size() const override { return 1; }
  Wait AllReduce(const at::Tensor& /*tensor*/) override {
    events_ += 's';
    return [this] { events_ += 'w'; };
  }
  Wait ReduceScatter(const at::Tensor& part, const at::Tensor& /*whole*/) override { return AllReduce(part); }
  Wait GatherParts(const at::Tensor& whole, const at::Tensor& /*part*/) override { return AllReduce(whole); }
  Wait AllToAll(const at::Tensor& received, const at::Tensor& /*whole*/) override { return AllReduce(received); }
  void Exchange(int /*peer*/, const Tensors& /*out*/, const Tensors& /*in*/) override {}
  Communicator& Subgroup(const std::vector<int>& /*ranks*/) override { return *this; }
  uint32_t Vote(uint32_t flags) override { return flags; }
  std::vector<std::string> AllGather(const std::string& bytes) override { return {bytes}; }
  void Close() override {}

 private:
  std::string& events_;
};

TEST(OverlapTest, GradientsLeaveDuringTheLastBackwardAndAreWaitedForAfterIt) {
  Model model("unconditional");
  std::string events;
  Network watched;
  for (Block block : model.network.blocks()) {
    block.forward = [&events, forward = block.forward](const Tensors& in, const Rng& rng) {
      Tensors out = forward(in, rng);
      if (out[0].requires_grad()) out[0].register_hook([&events](const at::Tensor&) { events += 'b'; });
      return out;
    };
    watched.Add(block);
  }
  model.network = watched;
  Diary diary(events);
  ExecutorGradients(model, diary, 3, false);
  events.erase(0, events.find('b'));  // Each group's first call, which sets it up.
  const std::string first_micro_batch(watched.blocks().size(), 'b');
  EXPECT_THAT(events, testing::MatchesRegex("(" + first_micro_batch + "(b+s){3,}w+){2}"));
}

TEST(StoreTest, TheNormOfMillionsOfGradientsKeepsItsDigits) {
  Parameter parameter = {.shape = {1 << 22}};
  Network network;
  network.Add({.parameters = {{"w", &parameter}}});
  const auto alone = GroupOfOne();
  const Mesh mesh = Mesh::Create(*alone, {});
  StateMemory memory(at::kCPU);
  ParameterStore store(PlanBuckets(network, {0, 1}, 0, 1), mesh, {}, at::kCPU, memory);
  store.AddGradients(0, {at::full({1 << 22}, 0.1)}, {});
  store.WaitForGradients();
  EXPECT_TRUE(Close(store.GradientNorm(), at::full({}, 204.8), 1e-6));
}

}  // namespace
}  // namespace dalle2
