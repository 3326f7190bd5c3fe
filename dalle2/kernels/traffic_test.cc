#include "dalle2/kernels/traffic.h"

#include "dalle2/base/torch.h"
#include "dalle2/kernels/gpu/host_gpu.h"
#include "dalle2/kernels/rowwise.h"
#include "gtest/gtest.h"

namespace dalle2 {
namespace {

using Counts = std::pair<int64_t, int64_t>;

// Operations and bytes.
Counts CountsOf(const std::function<void()>& work) {
  const TrafficCounter counter(at::kCPU);
  work();
  return {counter.total().operations, counter.total().bytes};
}

TEST(TrafficTest, CountsWhatEachOperatorReadsAndWrites) {
  const at::Tensor x = at::ones({10, 20});
  const at::Tensor row = at::ones({20});
  EXPECT_EQ(CountsOf([&] { at::exp(x); }), Counts(1, 800 + 800));
  EXPECT_EQ(CountsOf([&] { at::add(x, row.expand({10, 20})); }), Counts(1, 800 + 80 + 800));
  EXPECT_EQ(CountsOf([&] { x.to(at::kBFloat16); }), Counts(1, 800 + 400));
  EXPECT_EQ(CountsOf([&] { x.mul_(x); }), Counts(1, 3 * 800));
  EXPECT_EQ(CountsOf([&] { x.t().contiguous(); }), Counts(1, 800 + 800));
  EXPECT_EQ(CountsOf([&] { x.zero_(); }), Counts(1, 800));
}

TEST(TrafficTest, ViewsAreFreeAndProductsMoveNothing) {
  const at::Tensor x = at::ones({10, 20});
  EXPECT_EQ(CountsOf([&] { at::empty_like(x).view({4, 50}).t().chunk(2); }), Counts(0, 0));
  EXPECT_EQ(CountsOf([&] { at::linear(x, x); }), Counts(1, 0));
}

TEST(TrafficTest, CountsOurKernelsInBothPasses) {
  const at::Tensor x = at::ones({10, 20}).requires_grad_();
  const at::Tensor dy = at::ones({10, 10});
  // Running every block in this way keeps new tensors from being filled.
  const gpu::HostGpu host({.last_blocks = 100});
  EXPECT_EQ(CountsOf([&] { torch::autograd::grad({Gated(x, Activation::kSilu)}, {x}, {dy}); }),
            Counts(2, (800 + 400) + (800 + 400 + 800)));
}

}  // namespace
}  // namespace dalle2
