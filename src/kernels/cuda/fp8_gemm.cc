// LibTorch's fp8 GEMM cannot add to its result, which a weight's gradient needs. So this calls
// cuBLASLt itself.
#include <memory>
#include <type_traits>

#include <ATen/cuda/CUDAContextLight.h>
#include <cublasLt.h>

#include "sluice/core/error.h"
#include "src/kernels/cuda/launch.h"

namespace sluice::kernels::cuda {
namespace {

void check_cublas(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error("cuBLAS cannot ", action, " an fp8 GEMM: ", cublasLtGetStatusString(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class... Parameters, class... Arguments>
Owned<Handle> create(cublasStatus_t (*make)(Handle*, Parameters...),
                     cublasStatus_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check_cublas(make(&handle, arguments...), "describe");
  return {handle, destroy};
}

// cuBLAS is column-major, so to it this is the transpose.
Owned<cublasLtMatrixLayout_t> row_major(cudaDataType type, int64_t rows, int64_t width) {
  return create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, width, rows, width);
}

Owned<cublasLtMatrixLayout_t> layout_of(const Fp8Operand& operand) {
  return row_major(operand.format == Fp8Format::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2,
                   operand.rows, operand.fp8.elements / operand.rows);
}

}  // namespace

// In cuBLAS's terms: result^T = b a^T, so `b` is its first factor.
void fp8_gemm(const Fp8Operand& a, const Fp8Operand& b, Buffer bias, Buffer result, bool adds,
              Buffer workspace) {
  const auto gemm =
      create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&]<class T>(cublasLtMatmulDescAttributes_t attribute, T value) {
    check_cublas(cublasLtMatmulDescSetAttribute(gemm.get(), attribute,
                                                static_cast<const void*>(&value), sizeof(T)),
                 "describe");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b.scale.data);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a.scale.data);
  if (!bias.empty()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
  }
  const auto first = layout_of(b);
  const auto second = layout_of(a);
  const auto out =
      row_major(result.dtype == DType::kFp32 ? CUDA_R_32F : CUDA_R_16BF, a.rows, b.rows);

  const auto wishes = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
  const uint64_t room = workspace.bytes();
  check_cublas(cublasLtMatmulPreferenceSetAttribute(
                   wishes.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &room, sizeof room),
               "describe");
  cublasLtHandle_t handle = at::cuda::getCurrentCUDABlasLtHandle();
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  check_cublas(cublasLtMatmulAlgoGetHeuristic(handle, gemm.get(), first.get(), second.get(),
                                              out.get(), out.get(), wishes.get(), 1, &best, &found),
               "plan");
  if (found == 0) check_cublas(CUBLAS_STATUS_NOT_SUPPORTED, "plan");

  const float alpha = 1;
  const float beta = adds ? 1 : 0;
  check_cublas(cublasLtMatmul(handle, gemm.get(), &alpha, b.fp8.data, first.get(), a.fp8.data,
                              second.get(), &beta, result.data, out.get(), result.data, out.get(),
                              &best.algo, workspace.data, room, current_stream()),
               "run");
}

GpuDescription describe_gpu(int index) {
  const cudaDeviceProp* gpu = at::cuda::getDeviceProperties(static_cast<c10::DeviceIndex>(index));
  return {gpu->name, gpu->major, gpu->minor};
}

}  // namespace sluice::kernels::cuda
