// The part of LibTorch that the project uses, and the vocabulary built on it.
#pragma once

#include <map>
#include <string>
#include <vector>

// clang-format off: LibTorch first, so that logging.h has the last word on LOG and CHECK.
#include "ATen/ATen.h"
#include "ATen/Parallel.h"
#include "ATen/autocast_mode.h"
#include "torch/csrc/autograd/autograd.h"
#include "torch/csrc/distributed/c10d/Backend.hpp"
#include "dalle2/base/logging.h"
// clang-format on

namespace dalle2 {

using Tensors = std::vector<at::Tensor>;

// Named values. In a batch, dimension 0 of each one counts the samples.
using TensorMap = std::map<std::string, at::Tensor, std::less<>>;

// A run of the elements of a named tensor, in row-major order.
struct Piece {
  std::string name;
  std::vector<int64_t> shape;  // Of the whole.
  int64_t begin;
  at::Tensor values;
};
using Pieces = std::vector<Piece>;

// Each tensor as one piece.
Pieces AsPieces(const TensorMap& tensors);

// Copies a host tensor to `device` without making the host wait for it.
at::Tensor ToDevice(const at::Tensor& tensor, at::Device device);
TensorMap ToDevice(const TensorMap& tensors, at::Device device);

// The samples [begin, end) of a batch, as views.
TensorMap SliceBatch(const TensorMap& batch, int64_t begin, int64_t end);

// Batches with the same names, end to end.
TensorMap JoinBatches(const std::vector<TensorMap>& batches);

// Keeps a thread that is one of many from starting a team of compute threads of its own.
void UseOneComputeThread();

// `values` [batch] as [batch, 1, ...], to broadcast against `like`.
at::Tensor PerSample(const at::Tensor& values, const at::Tensor& like);

}  // namespace dalle2
