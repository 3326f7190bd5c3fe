// The kernels' index arithmetic beyond 2^31 elements. The tensors are address space that is never touched, but for
// their last sample, and only the last blocks of each launch run.

#include <sys/mman.h>

#include "c10/core/CPUAllocator.h"
#include "dalle2/base/rng.h"
#include "dalle2/kernels/gpu/host_gpu.h"
#include "dalle2/kernels/gpu/norms.h"
#include "dalle2/kernels/gpu/updates.h"
#include "dalle2/kernels/positions.h"
#include "dalle2/kernels/rowwise.h"
#include "dalle2/kernels/softmax.h"
#include "dalle2/testing/recording.h"

namespace dalle2::gpu {
namespace {

// Past the range of unsigned indices too.
constexpr int64_t kElements = int64_t{1} << 32;

// Its large tensors are zeros that take no memory until they are written.
class LazyAllocator : public at::Allocator {
 public:
  LazyAllocator() { c10::SetCPUAllocator(this); }
  ~LazyAllocator() override { c10::SetCPUAllocator(usual_); }

  at::DataPtr allocate(size_t bytes) override {
    if (bytes < 1 << 20) return usual_->allocate(bytes);
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "This machine does not overcommit memory.");
    return c10::InefficientStdFunctionContext::makeDataPtr(data, [bytes](void* at) { munmap(at, bytes); }, at::kCPU);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  at::Allocator* usual_ = c10::GetCPUAllocator();
};

class LargeTensorTest : public testing::Test {
 protected:
  // It gets some samples, and the ordinal of the first.
  using Function = std::function<at::Tensor(const at::Tensor& x, int64_t first)>;

  static at::Tensor Last(const at::Tensor& x) { return x.slice(0, -1); }

  // So many samples like `last`, of which only the last has values.
  static at::Tensor EndingIn(const at::Tensor& last, int64_t samples) {
    std::vector<int64_t> shape = last.sizes().vec();
    shape[0] = samples;
    at::Tensor all = at::empty(shape, last.options(), last.suggest_memory_format());
    Last(all).copy_(last);
    return all;
  }

  // The last sample of a huge batch must get what it gets alone. The other tests show that that is right.
  static void ExpectLastSampleAsAlone(const Function& function, const at::Tensor& sample) {
    const int64_t samples = kElements / sample.numel() + 2;
    const at::Tensor alone = sample.detach().requires_grad_();
    const at::Tensor all = EndingIn(sample, samples).requires_grad_();
    const at::Tensor expected = function(alone, samples - 1);
    const at::Tensor found = function(all, 0);
    EXPECT_TRUE(at::equal(Last(found), expected));
    const at::Tensor dy = Pattern("dy", expected.sizes()).contiguous(expected.suggest_memory_format());
    const at::Tensor expected_dx = torch::autograd::grad({expected}, {alone}, {dy})[0];
    EXPECT_GT(expected_dx.abs().max().item<float>(), 0);
    EXPECT_TRUE(at::equal(Last(torch::autograd::grad({found}, {all}, {EndingIn(dy, samples)})[0]), expected_dx));
  }

 private:
  LazyAllocator allocator_;
  HostGpu host_{{.last_blocks = 4}};
};

TEST_F(LargeTensorTest, Norms) {
  ExpectLastSampleAsAlone([](const at::Tensor& x, int64_t) { return GroupNorm(x, {}, 2, 1e-5, {.silu = true}); },
                          Pattern("x", {1, 8, 100, 100}).contiguous(at::MemoryFormat::ChannelsLast));
  // With a scale and a shift, a block has one sample.
  const auto with_scale = [](const at::Tensor& x) {
    return AfterNorm{.scale_shift = EndingIn(Pattern("scale", {1, 2 * x.size(2)}), x.size(0))};
  };
  ExpectLastSampleAsAlone([&](const at::Tensor& x, int64_t) { return LayerNorm(x, 1e-5, with_scale(x)); },
                          Pattern("x", {1, 100, 16}));
}

TEST_F(LargeTensorTest, PointwiseKernels) {
  ExpectLastSampleAsAlone([](const at::Tensor& x, int64_t) { return dalle2::Gated(x, Activation::kGelu); },
                          Pattern("x", {1, 5, 70}));
  const at::Tensor angles = Pattern("angles", {5, 4});
  ExpectLastSampleAsAlone([&](const at::Tensor& x, int64_t) { return dalle2::Rotate(x, angles.cos(), angles.sin()); },
                          Pattern("x", {1, 3, 5, 64}));
  ExpectLastSampleAsAlone([](const at::Tensor& x, int64_t) { return dalle2::ShiftTokens(x, 2, 3); },
                          Pattern("x", {1, 10, 64}));
}

TEST_F(LargeTensorTest, SoftmaxAndCrossEntropy) {
  ExpectLastSampleAsAlone([](const at::Tensor& x, int64_t) { return dalle2::Softmax(x, 2); }, Pattern("x", {1, 3, 70}));
  const auto loss = [](const at::Tensor& x, int64_t) {
    return dalle2::CrossEntropy(x, EndingIn(at::tensor({int64_t{77}}), x.size(0)));
  };
  ExpectLastSampleAsAlone(loss, Pattern("x", {1, 5001}));
}

TEST_F(LargeTensorTest, RandomNumbers) {
  const auto drop = [](const at::Tensor& x, int64_t first) {
    return Rng(3).ForSamples(first, x.size(0)).WithDropout().Dropout(x, 0.5);
  };
  ExpectLastSampleAsAlone(drop, Pattern("x", {1, 1001}));
  const int64_t samples = kElements / 1001 + 2;
  EXPECT_TRUE(
      at::equal(Last(Rng(3).ForSamples(0, samples).Normal({1001})), Rng(3).ForSamples(samples - 1, 1).Normal({1001})));
}

TEST_F(LargeTensorTest, CopiesAndAdamW) {
  const std::vector<int64_t> filter = {1, 10, 3, 3};
  std::vector<Tensors> results;
  for (const int64_t filters : {int64_t{1}, kElements / 90 + 2}) {
    const auto state = [&](const char* name) { return EndingIn(Pattern(name, filter).abs(), filters); };
    const auto channels_last = [&](const char* name) {
      return EndingIn(Pattern(name, filter).to(at::kBFloat16).contiguous(at::MemoryFormat::ChannelsLast), filters);
    };
    const Tensors tensors = {state("w"), state("g"), state("m"), state("v"), state("ema"), channels_last("copy")};
    CopyEach({tensors[1]}, {channels_last("gradient")}, Write::kAdd);
    const auto flat = [&](int i) { return tensors[i].view(-1); };
    FusedAdamW({{flat(0), flat(1), flat(2), flat(3), flat(4), tensors[5], true}})
        .Run({0.5, 0.9, 0.99, 0.2, 1e-8, 0.75, at::zeros({}), at::ones({}), at::ones({})});
    results.push_back(tensors);
  }
  for (size_t i = 0; i < results[0].size(); ++i) EXPECT_TRUE(at::equal(Last(results[1][i]), results[0][i])) << i;
  EXPECT_FALSE(at::equal(results[0][0], Pattern("w", filter).abs()));
}

}  // namespace
}  // namespace dalle2::gpu
