#include "dalle2/meta/meta_gpu.h"

#include "dalle2/nn/autocast.h"
#include "gtest/gtest.h"

namespace dalle2 {
namespace {

constexpr int64_t kMib = 1 << 20;

// The sizes are those that torch.cuda.memory_reserved gives for the same calls, on the null GPU.
TEST(CachingAllocatorTest, ReservesSegmentsAsPyTorchDoes) {
  CachingAllocator allocator;
  allocator.Allocate(1);
  allocator.Allocate(kMib);
  EXPECT_EQ(allocator.reserved_bytes(), 2 * kMib);
  allocator.Allocate(kMib + 1);
  EXPECT_EQ(allocator.reserved_bytes(), 22 * kMib);
  allocator.Allocate(18 * kMib);  // It fits behind the last one.
  allocator.Allocate(21 * kMib);
  EXPECT_EQ(allocator.reserved_bytes(), 44 * kMib);
  EXPECT_EQ(allocator.allocated_bytes(), 41 * kMib + 2);
}

TEST(CachingAllocatorTest, JoinsFreeBlocksOnlyWithinASegment) {
  CachingAllocator allocator;
  const int64_t first = allocator.Allocate(5 * kMib);
  const int64_t second = allocator.Allocate(5 * kMib);
  const int64_t third = allocator.Allocate(5 * kMib);
  const int64_t other = allocator.Allocate(20 * kMib);
  for (const int64_t address : {first, third, other, second}) allocator.Free(address);
  EXPECT_EQ(allocator.Allocate(20 * kMib), first);
  EXPECT_EQ(allocator.reserved_bytes(), 40 * kMib);
  allocator.Free(first);
  allocator.Allocate(40 * kMib);
  EXPECT_EQ(allocator.reserved_bytes(), 80 * kMib);
  EXPECT_EQ(allocator.largest_temporary_bytes(), 20 * kMib);
}

TEST(MetaGpuTest, GivesTheShapesThatTheCpuGives) {
  std::vector<Tensors> results;
  for (const at::Device device : {at::Device(at::kCPU), MetaGpu()}) {
    const at::Tensor x = at::ones({2, 4, 9, 7}, device);
    const at::Tensor filters = at::ones({4, 4, 4, 4}, device);
    const at::Tensor index = at::arange(3, x.options().dtype(at::kLong));
    results.push_back({at::conv2d(x, filters, {}, 2, 1), at::conv_transpose2d(x, filters, {}, 2, 1), x.abs(), x.relu(),
                       x.index_select(-1, index), x.sum({1, 2}), x > 0, at::where(x > 0, x, 0),
                       at::scaled_dot_product_attention(x, x, x), index});
  }
  for (size_t i = 0; i < results[0].size(); ++i) {
    EXPECT_EQ(results[1][i].sizes(), results[0][i].sizes()) << i;
    EXPECT_EQ(results[1][i].scalar_type(), results[0][i].scalar_type()) << i;
  }
}

TEST(MetaGpuTest, KeepsWhatCudaAutocastKeepsForBackward) {
  const MetaMemory memory;
  const at::Tensor x = at::empty({8, 1024}, MetaGpu()).requires_grad_();
  const at::Tensor weight = at::empty({512, 1024}, MetaGpu()).requires_grad_();
  const int64_t before = memory.allocator().allocated_bytes();
  const AutocastScope autocast(MetaGpu(), at::kBFloat16);
  const at::Tensor y = at::linear(x, weight).softmax(1);
  EXPECT_EQ(y.scalar_type(), at::kFloat);
  // 16-bit copies of the input and the weight, and the softmax in fp32.
  EXPECT_EQ(memory.allocator().allocated_bytes() - before, 2 * (x.numel() + weight.numel()) + 4 * y.numel());
}

}  // namespace
}  // namespace dalle2
