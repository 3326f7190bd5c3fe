#include "dalle2/base/rng.h"

#include <algorithm>
#include <numbers>

#include "ATen/core/PhiloxRNGEngine.h"
#include "dalle2/base/hash.h"
#include "dalle2/kernels/gpu/random.h"
#include "dalle2/kernels/gpu/selection.h"

namespace dalle2 {
namespace {

std::vector<int64_t> BatchShape(int64_t samples, at::IntArrayRef shape) {
  std::vector<int64_t> full = {samples};
  full.insert(full.end(), shape.begin(), shape.end());
  return full;
}

at::Tensor GpuNoise(gpu::Distribution distribution, const gpu::RandomStream& stream, int64_t samples,
                    at::IntArrayRef shape, at::Device device) {
  const at::Tensor flat = gpu::MakeNoise(distribution, stream, samples, c10::multiply_integers(shape), device);
  return flat.view(BatchShape(samples, shape));
}

}  // namespace

Rng Rng::Fork(std::string_view purpose) const {
  Rng fork = *this;
  fork.key_ = Hash(key_, purpose);
  return fork;
}

Rng Rng::Fork(int64_t index) const {
  Rng fork = *this;
  fork.key_ = Hash(key_, static_cast<uint64_t>(index));
  return fork;
}

Rng Rng::ForSamples(int64_t first, int64_t count) const {
  Rng other = *this;
  other.first_ = first;
  other.count_ = count;
  return other;
}

// Philox4x32-10 (Salmon et al., 2011). Its counter holds the ordinal and the element's index.
at::Tensor Rng::HostUniform(int64_t per_sample) const {
  constexpr int64_t kChunk = 16384;  // A multiple of the four numbers that one counter value gives.
  at::Tensor result = at::empty({count_, per_sample});
  auto* data = result.data_ptr<float>();
  const int64_t chunks = (per_sample + kChunk - 1) / kChunk;
  const int64_t grain = std::max<int64_t>(1, kChunk / std::max<int64_t>(per_sample, 1));
  at::parallel_for(0, count_ * chunks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sample = task / chunks;
      const int64_t start = task % chunks * kChunk;
      at::Philox4_32 engine(key_, first_ + sample, start / 4);
      for (int64_t i = start; i < std::min(start + kChunk, per_sample); ++i) {
        data[sample * per_sample + i] = static_cast<float>(engine() >> 8) * 0x1p-24F;
      }
    }
  });
  return result;
}

at::Tensor Rng::Uniform(at::IntArrayRef shape) const {
  if (gpu::Uses(gpu::kNoise, device_))
    return GpuNoise(gpu::Distribution::kUniform, {key_, first_}, count_, shape, device_);
  return ToDevice(HostUniform(c10::multiply_integers(shape)), device_).view(BatchShape(count_, shape));
}

// Box-Muller, on the device.
at::Tensor Rng::Normal(at::IntArrayRef shape) const {
  if (gpu::Uses(gpu::kNoise, device_))
    return GpuNoise(gpu::Distribution::kNormal, {key_, first_}, count_, shape, device_);
  const int64_t elements = c10::multiply_integers(shape);
  const at::Tensor pairs = Uniform({(elements + 1) / 2, 2});
  const at::Tensor radius = (1 - pairs.select(2, 0)).log_().mul_(-2).sqrt_();
  const at::Tensor angle = pairs.select(2, 1) * (2 * std::numbers::pi);
  const at::Tensor normal = at::stack({radius * angle.cos(), radius * angle.sin()}, 2);
  return normal.flatten(1).narrow(1, 0, elements).reshape(BatchShape(count_, shape));
}

at::Tensor Rng::Integers(int64_t end) const {
  return ToDevice(HostUniform(1).view(-1).to(at::kDouble).mul_(end).to(at::kLong), device_);
}

at::Tensor Rng::Bernoulli(double probability) const { return ToDevice(HostUniform(1).view(-1) < probability, device_); }

Rng Rng::WithDropout() const {
  Rng other = *this;
  other.drops_ = true;
  return other;
}

// The device hashes each element's index with a key of its sample.
at::Tensor Rng::DeviceBits(int64_t per_sample) const {
  // MurmurHash3's finaliser. ATen shifts signed numbers, so the masks clear the sign's copies.
  const auto mix = [](at::Tensor bits) {
    bits.bitwise_xor_(at::bitwise_right_shift(bits, 16).bitwise_and_(0xFFFF)).mul_(static_cast<int32_t>(0x85EBCA6B));
    bits.bitwise_xor_(at::bitwise_right_shift(bits, 13).bitwise_and_(0x7FFFF)).mul_(static_cast<int32_t>(0xC2B2AE35));
    return bits;
  };
  const at::Tensor keys = at::empty({count_, 1}, at::kInt);
  for (int64_t i = 0; i < count_; ++i) keys.data_ptr<int32_t>()[i] = static_cast<int32_t>(Hash(key_, first_ + i));
  const at::Tensor index = at::arange(per_sample, at::TensorOptions(device_).dtype(at::kInt));
  return mix(at::bitwise_xor(ToDevice(keys, device_), mix(index)));
}

at::Tensor Rng::DeviceUniform(at::IntArrayRef shape) const {
  if (gpu::Uses(gpu::kNoise, device_))
    return GpuNoise(gpu::Distribution::kHashedUniform, {key_, first_}, count_, shape, device_);
  const at::Tensor bits = DeviceBits(c10::multiply_integers(shape)).bitwise_right_shift_(9);  // In [-2^22, 2^22).
  return bits.to(at::kFloat).add_(0x1p22 + 0.5).mul_(0x1p-23).view(BatchShape(count_, shape));
}

at::Tensor Rng::Dropout(const at::Tensor& x, double probability) const {
  if (!drops_ || probability == 0) return x;
  if (gpu::Uses(gpu::kDropout, x)) return gpu::Drop(x, count_, gpu::MaskOf({key_, first_}, probability));
  const at::Tensor keep = DeviceBits(x.numel() / count_) >= static_cast<int64_t>((probability - 0.5) * 0x1p32);
  return x * keep.view(x.sizes()) / (1 - probability);
}

bool Rng::SharedCoin(double probability) const { return UnitInterval(Mix(key_)) < probability; }

}  // namespace dalle2
