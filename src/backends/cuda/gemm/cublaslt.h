#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

/// GEMM by cuBLASLt.
///
/// GEMMs that differ only in their tokens, within one power of two, share an algorithm. So the warm-up, which runs each
/// power, loads every kernel that a run will use, and the driver takes no more memory later.
class CublasLt {
 public:
  CublasLt();

  void run(const Context& context, const MatMul& op);

 private:
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<std::array<int64_t, 14>, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace onefit::cuda
