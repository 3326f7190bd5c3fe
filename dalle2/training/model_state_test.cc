// Guarded state in host memory is updated a chunk at a time. These parameters span several chunks.

#include "dalle2/training/model_state.h"

#include "gtest/gtest.h"

namespace dalle2 {
namespace {

constexpr ModelState::Guarded kEverything = {.copies = true, .masters = true, .optimizer = true};

// A matrix that decays, a vector that does not, and a frozen matrix. None of them ends where a chunk does.
class Model {
 public:
  explicit Model(const ModelState::Guarded& guarded) {
    config_.mutable_train()->set_global_batch_size(1);
    Network network;
    network.Add({.parameters = {{"matrix", &matrix_}, {"vector", &vector_}, {"frozen", &frozen_}}});
    const Freezing freezing(network, {"frozen"});
    state_ = std::make_unique<ModelState>(config_, PlanBuckets(network, {0, 1}, 0, 1, freezing), mesh_, at::kCPU,
                                          at::kFloat, StateMemory(at::kCPU));
    for (const Piece& piece : state_->store().WeightPieces("")) piece.values.copy_(Wave(piece.values.numel(), 0));
    state_->InitEma();
    state_->PublishWeights();
    state_->Guard(guarded);
  }

  ModelState& state() { return *state_; }

  void Step(int step) {
    const Tensors gradients = {Wave(matrix_.size(), step).view(matrix_.shape), Wave(vector_.size(), -step)};
    state_->store().AddGradients(0, gradients, {});
    state_->store().WaitForGradients();
    state_->Update(step, /*lr=*/0.01, /*loss=*/at::ones({}), /*loss_scale=*/at::ones({}));
  }

  at::Tensor Values(const std::string& name) const {
    const Pieces pieces = state_->pieces();
    return std::ranges::find(pieces, name, &Piece::name)->values;
  }

 private:
  static at::Tensor Wave(int64_t length, int phase) { return (at::arange(length, at::kFloat) + phase).sin(); }

  Config config_;
  Parameter matrix_ = {.shape = {333, 501}};
  Parameter vector_ = {.shape = {100001}};
  Parameter frozen_ = {.shape = {5, 7}};
  std::unique_ptr<Communicator> alone_ = GroupOfOne();
  Mesh mesh_ = Mesh::Create(*alone_, {});
  std::unique_ptr<ModelState> state_;
};

TEST(ModelStateTest, AGuardedUpdateGivesTheBitsOfAnUnguardedOne) {
  for (const int threads : {1, 2}) {
    at::set_num_threads(threads);
    Model unguarded({});
    Model guarded(kEverything);
    const at::Tensor initial = guarded.Values("weights/vector").clone();
    for (int step = 1; step <= 3; ++step) {
      unguarded.Step(step);
      guarded.Step(step);
    }
    EXPECT_FALSE(at::equal(guarded.Values("weights/vector"), initial));
    for (const Piece& piece : unguarded.state().pieces())
      EXPECT_TRUE(at::equal(guarded.Values(piece.name), piece.values)) << piece.name;
    EXPECT_EQ(guarded.state().FindChangeInMemory(4), std::nullopt);
  }
}

TEST(ModelStateTest, AFlippedBitAnywhereNamesTheUpdateThatFollowedIt) {
  at::set_num_threads(1);
  const std::vector<std::pair<std::string, int64_t>> places = {
      {"weights/matrix", 0},    {"weights/matrix", 65535}, {"weights/matrix", 65536}, {"weights/vector", -1},
      {"adam_m/matrix", 70000}, {"adam_v/vector", -1},     {"weights/frozen", 3}};
  for (const auto& [name, index] : places) {
    for (const int last_step : {1, 3}) {
      Model model(kEverything);
      model.Step(1);
      model.Values(name).view(at::kInt)[index].bitwise_xor_(1);
      for (int step = 2; step <= last_step; ++step) model.Step(step);
      EXPECT_EQ(model.state().FindChangeInMemory(last_step + 1), 2) << name << "[" << index << "]";
    }
  }
}

}  // namespace
}  // namespace dalle2
