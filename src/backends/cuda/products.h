#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

/// Matrix products by cuBLASLt, with a plan kept for each shape.
class Products {
 public:
  Products();

  void run(const Context& context, const MatMul& op);

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  using Key = std::array<int64_t, 12>;

  struct Product {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description;
    Layout a, b, addend, out;
    cublasLtMatmulAlgo_t algorithm;
  };

  Product plan(const Context& context, const MatMul& op) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<Key, Product> plans_;
};

}  // namespace onefit::cuda
