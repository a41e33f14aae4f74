// cuBLASLt is column-major, so it is asked for outᵀ = bᵀ · aᵀ.
#include "backends/cuda/products.h"

#include <algorithm>
#include <cstdlib>

namespace onefit::cuda {
namespace {

/// Batches of ever new lengths must not grow the cache for ever.
constexpr size_t kMostPlans = 8192;

void check_lt(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed: ", cublasLtGetStatusString(status), ".");
}

/// The largest power of two, up to 16, that divides every address.
uint32_t alignment_of(const MatMul& op) {
  uintptr_t bits = 16;
  for (const Tensor* t : {&op.out, &op.a, &op.b, &op.addend, &op.bias}) bits |= reinterpret_cast<uintptr_t>(t->data);
  return bits & -bits;
}

cublasLtMatrixLayout_t layout_of(const Tensor& t) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_lt(
      cublasLtMatrixLayoutCreate(&layout, t.dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F, t.cols, t.rows, t.stride));
  return layout;
}

template <class T>
void set(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t name, const T& value) {
  check_lt(cublasLtMatmulDescSetAttribute(description, name, &value, sizeof(T)));
}

template <class T>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name, const T& value) {
  check_lt(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof(T)));
}

const Tensor& addend_of(const MatMul& op) { return op.addend ? op.addend : op.out; }

}  // namespace

Products::Products() {
  cublasLtHandle_t handle = nullptr;
  check_lt(cublasLtCreate(&handle));
  handle_.reset(handle);
}

Products::Product Products::plan(const Context& context, const MatMul& op) const {
  cublasLtMatmulDesc_t description = nullptr;
  check_lt(cublasLtMatmulDescCreate(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Product product{decltype(Product::description)(description), Layout(layout_of(op.a)), Layout(layout_of(op.b)),
                  Layout(layout_of(addend_of(op))), Layout(layout_of(op.out))};
  set(description, CUBLASLT_MATMUL_DESC_TRANSA, op.form == Form::nt ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(description, CUBLASLT_MATMUL_DESC_TRANSB, op.form == Form::tn ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (op.bias) {
    set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data);
  }

  cublasLtMatmulPreference_t preference = nullptr;
  check_lt(cublasLtMatmulPreferenceCreate(&preference));
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
  set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, context.workspace.size());
  // Partial sums stay in fp32.
  set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  for (const auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(preference, name, alignment_of(op));
  }
  std::array<cublasLtMatmulHeuristicResult_t, 8> candidates{};
  int found = 0;
  check_lt(cublasLtMatmulAlgoGetHeuristic(handle_.get(), description, product.b.get(), product.a.get(),
                                          product.addend.get(), product.out.get(), preference, candidates.size(),
                                          candidates.data(), &found));
  expect(found > 0, "a cuBLASLt algorithm for this product");
  const char* pick = std::getenv("X_ALGO");
  product.algorithm = candidates[pick ? std::min(found - 1, std::atoi(pick)) : 0].algo;
  return product;
}

void Products::run(const Context& context, const MatMul& op) {
  const char* pick = std::getenv("X_ALGO");
  const Key key{op.out.rows,
                op.out.cols,
                op.depth(),
                op.out.stride,
                op.a.stride,
                op.b.stride,
                addend_of(op).stride,
                static_cast<int>(op.form),
                static_cast<int>(op.out.dtype),
                static_cast<int>(op.a.dtype),
                op.bias ? 1 : 0,
                alignment_of(op) + (pick ? 100 * std::atoi(pick) : 0)};
  if (plans_.size() >= kMostPlans) plans_.clear();
  auto found = plans_.find(key);
  if (found == plans_.end()) found = plans_.emplace(key, plan(context, op)).first;
  const Product& product = found->second;

  if (op.bias) set(product.description.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data);
  const float keep = op.addend ? 1 : 0;
  check_lt(cublasLtMatmul(handle_.get(), product.description.get(), &op.scale, op.b.data, product.b.get(), op.a.data,
                          product.a.get(), &keep, addend_of(op).data, product.addend.get(), op.out.data,
                          product.out.get(), &product.algorithm, context.workspace.data(), context.workspace.size(),
                          context.stream));
}

void run(const Context& context, const MatMul& op) { context.products.run(context, op); }

}  // namespace onefit::cuda
