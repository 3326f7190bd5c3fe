#include "dalle2/kernels/gpu/call.h"

#include <bit>

#include "ATen/record_function.h"

namespace dalle2::gpu {
namespace {

Type TypeOf(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kHalf) return Type::kHalf;
  if (tensor.scalar_type() == at::kBFloat16) return Type::kBFloat16;
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "No GPU kernel takes ", tensor.scalar_type());
  return Type::kFloat;
}

std::optional<RowMap> RowMapOf(const at::Tensor& tensor) {
  if (tensor.size(-1) > 1 && tensor.stride(-1) != 1) return std::nullopt;
  RowMap map = {.dims = 0};
  for (int64_t dim = tensor.dim() - 2; dim >= 0; --dim) {
    if (tensor.size(dim) == 1) continue;
    const int inner = map.dims - 1;
    if (inner >= 0 && tensor.stride(dim) == map.sizes[inner] * map.strides[inner]) {
      map.sizes[inner] *= tensor.size(dim);
      continue;
    }
    if (map.dims == RowMap::kMaxDims) return std::nullopt;
    map.sizes[map.dims] = tensor.size(dim);
    map.strides[map.dims] = tensor.stride(dim);
    ++map.dims;
  }
  map.dims = std::max(map.dims, 1);
  return map;
}

}  // namespace

Array Call::Hold(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.device().type() == device_.type(), "A kernel on ", device_, " got a tensor on ", tensor.device());
  operands_.push_back(tensor);
  int64_t bytes = tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) bytes *= tensor.stride(dim) == 0 ? 1 : tensor.size(dim);
  bytes_ += bytes;
  return {tensor.data_ptr(), TypeOf(tensor)};
}

Array Call::Dense(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  TORCH_CHECK(tensor.is_non_overlapping_and_dense());
  return Hold(tensor);
}

Rows Call::Strided(const at::Tensor& input) {
  if (!input.defined()) return {};
  const std::optional<RowMap> map = RowMapOf(input);
  return map ? Rows{Hold(input), *map} : Strided(input.contiguous());
}

float* Call::Floats(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kFloat);
  return static_cast<float*>(Dense(tensor).data);
}

void Call::Launch(const char* symbol, const Grid& grid, const void* arguments) const {
  RECORD_FUNCTION(symbol, std::vector<c10::IValue>(1, bytes_));
  TORCH_CHECK(grid.blocks <= INT32_MAX, symbol, " would need ", grid.blocks, " thread blocks.");
  LauncherOf(device_.type())(symbol, grid, arguments);
}

bool HasRowMap(const at::Tensor& tensor) { return RowMapOf(tensor).has_value(); }

RowBlock::RowBlock(int64_t width) {
  const int64_t packs = Call::CeilDivide(width, kPack);
  lanes = packs <= kWarp ? std::bit_ceil<uint32_t>(packs) : Call::CeilDivide(packs, kWarp) * kWarp;
  rows = std::max(1, 256 / lanes);
  threads = lanes * rows;
}

at::Tensor SumOverRows(const at::Tensor& terms, at::ScalarType type) {
  at::DimVector shape(terms.sizes());
  shape.erase(shape.end() - 2);
  at::Tensor sums = at::empty(shape, terms.options().dtype(type));
  const int64_t width = terms.size(-1);
  const int64_t blocks = sums.numel() / width * Call::CeilDivide(width, SumRows::kLanes * kPack);
  const int threads =
      std::min<int64_t>(Call::CeilDivide(terms.size(-2) * SumRows::kLanes, kWarp) * kWarp, SumRows::kMaxThreads);
  Call call(terms.device());
  call.Launch(SumRows{call.Contiguous(terms), call.Dense(sums), terms.size(-2), width},
              {blocks, threads, threads * kPack});
  return sums;
}

}  // namespace dalle2::gpu
