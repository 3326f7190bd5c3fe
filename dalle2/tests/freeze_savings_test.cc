// What train.freeze saves: work in backward, bytes on the wire, and memory.

#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/mock_accelerator.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/training/memory_estimate.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

// Rank 0 of a group whose other ranks do not exist. It counts the bytes that ring collectives would send.
class Meter : public Communicator {
 public:
  Meter(int size, double& sent) : size_(size), sent_(sent) {}
  int rank() const override { return 0; }
  int size() const override { return size_; }
  Wait AllReduce(const at::Tensor& tensor) override { return Count(2 * tensor.nbytes()); }
  Wait ReduceScatter(const at::Tensor& /*part*/, const at::Tensor& whole) override { return Count(whole.nbytes()); }
  Wait GatherParts(const at::Tensor& whole, const at::Tensor& /*part*/) override { return Count(whole.nbytes()); }
  Wait AllToAll(const at::Tensor& /*received*/, const at::Tensor& whole) override { return Count(whole.nbytes()); }
  void Exchange(int /*peer*/, const Tensors& /*out*/, const Tensors& /*in*/) override {}
  Communicator& Subgroup(const std::vector<int>& ranks) override {
    return *subgroups_.emplace_back(std::make_unique<Meter>(ranks.size(), sent_));
  }
  uint32_t Vote(uint32_t flags) override { return flags; }
  std::vector<std::string> AllGather(const std::string& bytes) override { return {static_cast<size_t>(size_), bytes}; }
  void Close() override {}

 private:
  Wait Count(size_t bytes) {
    sent_ += static_cast<double>(bytes) * (size_ - 1) / size_;
    return [] {};
  }

  int size_;
  double& sent_;
  std::vector<std::unique_ptr<Meter>> subgroups_;
};

class FreezeSavingsTest : public testing::Test {
 protected:
  Task MakeTiny(const Arguments& overrides, at::Device device = at::kCPU) const {
    Config config;
    CHECK_EQ(ParseText(TinyConfig(data), "", config), absl::OkStatus());
    CHECK_EQ(ApplyOverrides(Arguments{"decoder.unet.self_cond=false"} + overrides, config), absl::OkStatus());
    return MakeTask(config, device).value();
  }

  static std::unique_ptr<Stepper> Start(const Task& task, const Job& job) {
    std::unique_ptr<Stepper> stepper = Stepper::Create(task, job, TrainingData().encode, "").value();
    stepper->Initialize();
    return stepper;
  }

  static double SentInAStep(const Task& task) {
    double sent = 0;
    const Job job = {.group = std::make_unique<Meter>(2, sent)};
    const std::unique_ptr<Stepper> stepper = Start(task, job);
    sent = 0;
    stepper->Step(1, task.blank_batch(3), 1);
    return sent;
  }

  const ShardSet data{3, 7};
  const Arguments train_the_end = {"train.freeze=*,!final_resnet_block.*,!to_out.*"};
};

TEST_F(FreezeSavingsTest, BackwardStopsWhereNothingEarlierIsTrained) {
  for (const bool recompute : {false, true}) {
    Task task = MakeTiny(train_the_end + Arguments{absl::StrCat("parallel.recompute=", recompute ? "true" : "false")});
    std::map<std::string, int> runs;
    std::vector<std::string> with_graphs;
    Network watched;
    for (Block block : task.network.blocks()) {
      block.forward = [&, name = block.name, forward = block.forward](const Tensors& in, const Rng& rng) {
        Tensors out = forward(in, rng);
        ++runs[name];
        if (out[0].requires_grad()) with_graphs.push_back(name);
        return out;
      };
      watched.Add(block);
    }
    task.network = watched;
    const Job job;
    Start(task, job)->Step(1, task.blank_batch(6), 1);
    EXPECT_THAT(with_graphs, testing::UnorderedElementsAre("final_resnet_block", "to_out"));
    for (const auto& [name, count] : runs)
      EXPECT_EQ(count, recompute && std::ranges::count(with_graphs, name) > 0 ? 2 : 1) << name;
  }
}

TEST_F(FreezeSavingsTest, OnlyTrainedParametersTravelAsTheDryRunSays) {
  for (const int zero : {0, 1, 2, 3}) {
    SCOPED_TRACE(zero);
    const Arguments layout = {absl::StrCat("parallel.zero_stage=", zero), "decoder.unet.dim=32"};
    const Task task = MakeTiny(layout + train_the_end);
    double trained_bytes = 0;
    for (const auto& [name, parameter] : task.network.Parameters()) {
      if (name.starts_with("final_resnet_block.") || name.starts_with("to_out."))
        trained_bytes += 4.0 * static_cast<double>(parameter->size());
    }
    const double all_bytes = 4.0 * static_cast<double>(task.network.ParameterCount());
    // One of two ranks sends half of a buffer in a reduce-scatter or an all-gather, and an all-reduce is both. ZeRO-3
    // gathers all weights for the forward pass. The rest is padding.
    const double least = trained_bytes + (zero == 3 ? all_bytes / 2 : 0);
    const double sent = SentInAStep(task);
    EXPECT_GE(sent, 0.95 * least);
    EXPECT_LE(sent, 1.2 * least);
    EXPECT_LT(sent, (zero == 3 ? 0.45 : 0.1) * SentInAStep(MakeTiny(layout)));
    const MeshShape shape = MeshShape::Of(task.config, 2).value();
    EXPECT_NEAR(Predict(task.network, MeasureBlocks(task, {}), task.config, shape).sent, sent, 0.05 * sent);
  }
}

TEST_F(FreezeSavingsTest, TheSimulatedGpuNeedsLessForStateAndActivations) {
  const Arguments large = {"decoder.unet.dim=128", "data.image_size=64", "train.global_batch_size=64",
                           "validation.samples=0", "grid.pictures=0",    "train.precision=fp32"};
  const auto estimate = [](const Task& task) {
    return GpuMemoryEstimator(task, 1, [] { return TrainingData().encode; }).Of(task.config);
  };
  const Task task = MakeTiny(large + Arguments{"train.freeze=*,!to_out.*"});
  const MemoryEstimate frozen = estimate(task);
  const MemoryEstimate trained = estimate(MakeTiny(large));
  const auto parameters = static_cast<double>(task.network.ParameterCount());
  EXPECT_NEAR(frozen.state / parameters, 4, 0.1);
  EXPECT_NEAR(trained.state / parameters, 20, 0.5);
  EXPECT_LT(frozen.activations, 0.7 * trained.activations);
}

TEST_F(FreezeSavingsTest, AStepDoesNotWaitForAnAccelerator) {
  const Job job = {.device = MockAccelerator()};
  for (const char* layout : {"parallel.zero_stage=0", "parallel.zero_stage=3"}) {
    const Task task = MakeTiny(
        {layout, "train.freeze=init_conv.*,*attn*,*.bias", R"(optimizer.groups=[{parameters: "ups.*" lr_scale: 2}])"},
        job.device);
    const std::unique_ptr<Stepper> stepper = Start(task, job);
    stepper->Step(1, task.blank_batch(6), 1);
    const int64_t before = MockAcceleratorStalls();
    const Stepper::Outcome outcome = stepper->Step(2, task.blank_batch(6), 1);
    EXPECT_EQ(MockAcceleratorStalls(), before) << layout;
    EXPECT_GT(outcome.grad_norm.item<float>(), 0) << layout;
  }
}

}  // namespace
}  // namespace dalle2
