// Random numbers with no state to save. A draw depends on the seed, the purpose, the sample's ordinal in the run and
// the element's index, and on nothing else: not on the rank, the micro-batch or what was drawn before.
#pragma once

#include <cstdint>
#include <string_view>

#include "dalle2/base/torch.h"

namespace dalle2 {

class Rng {
 public:
  // Draws for the one sample with ordinal 0.
  explicit Rng(uint64_t seed, at::Device device = at::kCPU) : key_(seed), device_(device) {}

  // An independent stream. Draws of two kinds need two forks: the same call always gives the same numbers.
  Rng Fork(std::string_view purpose) const;
  Rng Fork(int64_t index) const;

  // The same stream, drawing for the `count` samples from ordinal `first` on.
  Rng ForSamples(int64_t first, int64_t count) const;

  // Each returns [samples, shape...] on the device.
  at::Tensor Uniform(at::IntArrayRef shape = {}) const;  // In [0, 1).
  at::Tensor Normal(at::IntArrayRef shape = {}) const;
  // In (0, 1), and computed on the device: for draws that are too large for the host.
  at::Tensor DeviceUniform(at::IntArrayRef shape) const;
  at::Tensor Integers(int64_t end) const;          // int64 in [0, end).
  at::Tensor Bernoulli(double probability) const;  // bool.

  // One toss that is the same for all samples, and known to the host.
  bool SharedCoin(double probability) const;

  // Zeroes each element of `x`, [samples, ...], with this probability, and scales up the rest. It does nothing unless
  // the stream comes from WithDropout, which only training calls.
  at::Tensor Dropout(const at::Tensor& x, double probability) const;
  Rng WithDropout() const;
  bool drops() const { return drops_; }

  // For a GPU kernel that makes dropout's mask itself.
  uint64_t key() const { return key_; }
  int64_t first_sample() const { return first_; }

 private:
  at::Tensor HostUniform(int64_t per_sample) const;
  at::Tensor DeviceBits(int64_t per_sample) const;

  uint64_t key_;
  at::Device device_;
  int64_t first_ = 0;
  int64_t count_ = 1;
  bool drops_ = false;
};

}  // namespace dalle2
