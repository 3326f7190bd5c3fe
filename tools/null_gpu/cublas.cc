// cuBLAS and cuBLASLt accept every product, and count it.

#include <cublasLt.h>
#include <cublas_v2.h>

#include "tools/null_gpu/common.h"

namespace null_gpu {

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NVIDIA's names.
extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = NewHandle<cublasHandle_t>();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t /*handle*/, cublasMath_t* mode) {
  *mode = CUBLAS_DEFAULT_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t /*handle*/, cublasPointerMode_t* mode) {
  *mode = CUBLAS_POINTER_MODE_HOST;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*operation*/,
                                              cublasLtMatrixLayout_t /*a*/, cublasLtMatrixLayout_t /*b*/,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t /*preference*/, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  *results = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

NULL_GPU_IGNORED(cublasDestroy_v2)
NULL_GPU_IGNORED(cublasSetMathMode)
NULL_GPU_IGNORED(cublasSetPointerMode_v2)
NULL_GPU_IGNORED(cublasSetStream_v2)
NULL_GPU_IGNORED(cublasSetWorkspace_v2)
NULL_GPU_IGNORED(cublasLtMatmulDescCreate)
NULL_GPU_IGNORED(cublasLtMatmulDescDestroy)
NULL_GPU_IGNORED(cublasLtMatmulDescSetAttribute)
NULL_GPU_IGNORED(cublasLtMatmulPreferenceCreate)
NULL_GPU_IGNORED(cublasLtMatmulPreferenceDestroy)
NULL_GPU_IGNORED(cublasLtMatmulPreferenceSetAttribute)
NULL_GPU_IGNORED(cublasLtMatrixLayoutCreate)
NULL_GPU_IGNORED(cublasLtMatrixLayoutDestroy)
NULL_GPU_IGNORED(cublasLtMatrixLayoutSetAttribute)

NULL_GPU_COUNTED("library", cublasSgemm_v2)
NULL_GPU_COUNTED("library", cublasDgemm_v2)
NULL_GPU_COUNTED("library", cublasSgemmEx)
NULL_GPU_COUNTED("library", cublasSgemmStridedBatched)
NULL_GPU_COUNTED("library", cublasDgemmStridedBatched)
NULL_GPU_COUNTED("library", cublasSgemv_v2)
NULL_GPU_COUNTED("library", cublasDgemv_v2)
NULL_GPU_COUNTED("library", cublasSdot_v2)
NULL_GPU_COUNTED("library", cublasDdot_v2)
NULL_GPU_COUNTED("library", cublasDotEx)
NULL_GPU_COUNTED("library", cublasGemmEx)
NULL_GPU_COUNTED("library", cublasGemmStridedBatchedEx)
NULL_GPU_COUNTED("library", cublasLtMatmul)

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace null_gpu
