// cuDNN's graph API. Every graph has one engine, which is deterministic and needs no workspace. A call is counted by
// its operation, its type and its memory format.

#include <cudnn.h>

#include "tools/null_gpu/common.h"

namespace null_gpu {
namespace {

// Words for the report. A descriptor takes over those of the descriptors that it refers to.
struct Descriptor {
  std::string operation;
  std::string type;
  std::string format;
};

Descriptor& DescriptorAt(const void* handle) { return *static_cast<Descriptor*>(const_cast<void*>(handle)); }

std::string OperationOf(cudnnBackendDescriptorType_t type) {
  if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) return "convolution";
  if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) return "convolution's data gradient";
  if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR) return "convolution's filter gradient";
  return type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR ? "attention" : "";
}

std::string NameOf(cudnnDataType_t type) {
  if (type == CUDNN_DATA_BFLOAT16) return "bf16";
  if (type == CUDNN_DATA_HALF) return "fp16";
  return type == CUDNN_DATA_FLOAT ? "fp32" : "other";
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NVIDIA's names.
extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = NewHandle<cudnnHandle_t>();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t /*handle*/, cudaStream_t* stream) {
  *stream = nullptr;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* handle) {
  *handle = new Descriptor{.operation = OperationOf(type)};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  delete static_cast<Descriptor*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  Descriptor& own = DescriptorAt(handle);
  if (name == CUDNN_ATTR_TENSOR_DATA_TYPE) own.type = NameOf(*static_cast<const cudnnDataType_t*>(values));
  if (name == CUDNN_ATTR_TENSOR_STRIDES && count > 2)
    own.format = static_cast<const int64_t*>(values)[1] == 1 ? "NHWC" : "NCHW";
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) return CUDNN_STATUS_SUCCESS;
  for (int64_t i = 0; i < count; ++i) {
    const void* part = static_cast<const void* const*>(values)[i];
    for (const auto word : {&Descriptor::operation, &Descriptor::type, &Descriptor::format}) {
      if (part != nullptr && (own.*word).empty()) own.*word = DescriptorAt(part).*word;
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t* count, void* values) {
  const bool is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  if (count != nullptr) *count = is_engine || type == CUDNN_TYPE_INT64 ? 1 : 0;
  if (wanted == 0 || values == nullptr) return CUDNN_STATUS_SUCCESS;
  if (is_engine) DescriptorAt(*static_cast<void**>(values)) = DescriptorAt(handle);
  if (type == CUDNN_TYPE_INT64)
    *static_cast<int64_t*>(values) = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 1 : 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t /*handle*/, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t /*arguments*/) {
  const Descriptor& words = DescriptorAt(plan);
  ++CounterOf("library", "cuDNN " + words.operation + " " + words.type + " " + words.format);
  return CUDNN_STATUS_SUCCESS;
}

NULL_GPU_IGNORED(cudnnDestroy)
NULL_GPU_IGNORED(cudnnSetStream)
NULL_GPU_IGNORED(cudnnBackendFinalize)
NULL_GPU_COUNTED("library", cudnnBatchNormalizationForwardInference)

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace null_gpu
