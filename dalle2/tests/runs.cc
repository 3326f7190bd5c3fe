#include "dalle2/tests/runs.h"

#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/io/npy.h"
#include "dalle2/testing/files.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

std::string TinyConfig(const ShardSet& data) {
  return absl::Substitute(R"(
      seed: 3
      decoder {
        unet { dim: 8 dim_mults: [1, 2] num_resnet_blocks: 0 resnet_groups: 2 attn_heads: 2 attn_dim_head: 4 sparse_attn: true
               image_embed_dim: $2 self_cond: true init_cross_embed_kernel_sizes: [1, 3] }
        diffusion { timesteps: 50 prediction: v }
        sampler { steps: 3 cond_scale: 2 }
      }
      data { url: "$0" image_embeddings_url: "$1" image_size: 8 random_crop {} flip: true shuffle_samples: 9 }
      train { global_batch_size: 6 steps: 12 threads: 1 }
      optimizer { lr: 2e-3 warmup_steps: 4 cosine_decay_steps: 20 eps: 1e-5 }
      ema { update_every: 2 update_after_step: 1 }
      validation { every_steps: 4 }
      grid { pictures: 2 }
      log { every_steps: 1 }
      parallel { bucket_mib: 0.05 })",
                          data.data().string(), data.embeddings().string(), ShardSet::kEmbedDim);
}

std::map<int, double> Metric(const Path& run, const std::string& name) {
  std::map<int, double> values;
  int last = 0;
  const std::string text = Contents(run / "metrics.jsonl");
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const nlohmann::json object = nlohmann::json::parse(line);
    const int step = object.at("step");
    EXPECT_GT(step, std::exchange(last, step));
    if (object.contains(name)) values[step] = object[name].is_null() ? NAN : object[name].get<double>();
  }
  return values;
}

TensorMap SavedState(const Path& run) {
  CheckpointReader reader = CheckpointReader::Open(FindCheckpoint(run).value()).value();
  TensorMap state;
  for (const StoredTensor& tensor : reader.manifest().tensors()) {
    state[tensor.name()] = at::empty(std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end()));
  }
  CHECK_EQ(reader.ReadInto(state), absl::OkStatus());
  return state;
}

at::Tensor LoadNpy(const Path& path) {
  NpyArray array = ReadNpy(path).value();
  return at::from_blob(array.values.data(), array.shape).clone();
}

std::string SaveNpy(const Path& path, const at::Tensor& tensor) {
  Put(path,
      EncodeNpy(tensor.sizes().vec(), {tensor.contiguous().data_ptr<float>(), static_cast<size_t>(tensor.numel())}));
  return path;
}

testing::AssertionResult SameBits(const TensorMap& actual, const TensorMap& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "other tensors";
  for (const auto& [name, tensor] : expected) {
    if (!at::equal(actual.at(name), tensor)) return testing::AssertionFailure() << name << " differs";
  }
  return testing::AssertionSuccess();
}

RunTest::RunTest() : root(NewFolder()) { Put(root / "tiny.textproto", TinyConfig(data)); }

Arguments RunTest::TrainCommand(const std::string& run, const Arguments& more) const {
  return Arguments{CommandPath("train"), "--config", root / "tiny.textproto", "--output_dir", root / run} + more;
}

}  // namespace dalle2
