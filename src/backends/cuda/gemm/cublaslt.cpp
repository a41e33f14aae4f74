#include "backends/cuda/gemm/cublaslt.h"

#include <bit>

namespace onefit::cuda {
namespace {

void check_lt(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed: ", cublasLtGetStatusString(status), ".");
}

/// The largest power of two, up to 16, that divides every address.
uint32_t alignment_of(const MatMul& op) {
  uintptr_t bits = 16;
  for (const Tensor* t : {&op.out, &op.a, &op.b, &op.addend, &op.bias}) bits |= reinterpret_cast<uintptr_t>(t->data);
  return bits & -bits;
}

cudaDataType_t type_of(DType dtype) {
  expect(is_float(dtype), "floating operands");
  return dtype == DType::bf16 ? CUDA_R_16BF : dtype == DType::f16 ? CUDA_R_16F : CUDA_R_32F;
}

const Tensor& addend_of(const MatMul& op) { return op.addend ? op.addend : op.out; }

/// The same GEMM with its tokens, which are the rows of `a`, raised to a power of two.
MatMul rounded_up(MatMul op) {
  const auto tokens = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(op.a.rows)));
  op.a.rows = tokens;
  (op.form == Form::tn ? op.b : op.out).rows = tokens;
  op.addend.rows = op.out.rows;
  return op;
}

/// A GEMM as cuBLASLt takes it. It is column-major, so it is asked for outᵀ = bᵀ · aᵀ.
class Description {
 public:
  Description(cublasLtHandle_t handle, const Context& context, const MatMul& op)
      : handle_(handle),
        context_(context),
        op_(op),
        a_(layout_of(op.a)),
        b_(layout_of(op.b)),
        addend_(layout_of(addend_of(op))),
        out_(layout_of(op.out)) {
    check_lt(cublasLtMatmulDescInit(&descriptor_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const auto set = [this](cublasLtMatmulDescAttributes_t name, const auto& value) {
      check_lt(cublasLtMatmulDescSetAttribute(&descriptor_, name, static_cast<const void*>(&value), sizeof(value)));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, op.form == Form::nt ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, op.form == Form::tn ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (op.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data);
    }
  }

  cublasLtMatmulAlgo_t best_algorithm() {
    cublasLtMatmulPreferenceOpaque_t preference;
    check_lt(cublasLtMatmulPreferenceInit(&preference));
    const auto set = [&preference](cublasLtMatmulPreferenceAttributes_t name, const auto& value) {
      check_lt(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof(value)));
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, context_.workspace.size());
    // If K is split, the partial sums are in fp32.
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        op_.batch_invariant ? CUBLASLT_REDUCTION_SCHEME_NONE : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      set(name, alignment_of(op_));
    }
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_lt(cublasLtMatmulAlgoGetHeuristic(handle_, &descriptor_, &b_, &a_, &addend_, &out_, &preference, 1, &best,
                                            &found));
    expect(found == 1, "a cuBLASLt algorithm for this GEMM");
    return best.algo;
  }

  bool allows(const cublasLtMatmulAlgo_t& algorithm) {
    cublasLtMatmulHeuristicResult_t result{};
    return cublasLtMatmulAlgoCheck(handle_, &descriptor_, &b_, &a_, &addend_, &out_, &algorithm, &result) ==
               CUBLAS_STATUS_SUCCESS &&
           result.workspaceSize <= context_.workspace.size();
  }

  void run(const cublasLtMatmulAlgo_t& algorithm) {
    const float beta = op_.addend ? 1 : 0;
    check_lt(cublasLtMatmul(handle_, &descriptor_, &op_.scale, op_.b.data, &b_, op_.a.data, &a_, &beta,
                            addend_of(op_).data, &addend_, op_.out.data, &out_, &algorithm, context_.workspace.data(),
                            context_.workspace.size(), context_.stream));
  }

 private:
  static cublasLtMatrixLayoutOpaque_t layout_of(const Tensor& t) {
    cublasLtMatrixLayoutOpaque_t layout;
    check_lt(cublasLtMatrixLayoutInit(&layout, type_of(t.dtype), t.cols, t.rows, t.stride));
    return layout;
  }

  cublasLtHandle_t handle_;
  const Context& context_;
  const MatMul& op_;
  cublasLtMatmulDescOpaque_t descriptor_{};
  cublasLtMatrixLayoutOpaque_t a_, b_, addend_, out_;
};

}  // namespace

CublasLt::CublasLt() {
  cublasLtHandle_t handle = nullptr;
  check_lt(cublasLtCreate(&handle));
  handle_.reset(handle);
}

void CublasLt::run(const Context& context, const MatMul& op) {
  const MatMul rounded = rounded_up(op);
  const std::array<int64_t, 14> key{rounded.out.rows,
                                    op.out.cols,
                                    rounded.k(),
                                    op.out.stride,
                                    op.a.stride,
                                    op.b.stride,
                                    op.addend.stride,
                                    static_cast<int>(op.form),
                                    static_cast<int>(op.out.dtype),
                                    static_cast<int>(op.a.dtype),
                                    op.bias ? 1 : 0,
                                    op.batch_invariant ? 1 : 0,
                                    op.addend.data == op.out.data ? 1 : 0,
                                    alignment_of(op)};
  auto known = algorithms_.find(key);
  if (known == algorithms_.end()) {
    // With few tokens one tile should cover any number that may come. With many, the first is the run's usual size.
    known =
        algorithms_.emplace(key, Description(handle_.get(), context, op.a.rows <= 256 ? rounded : op).best_algorithm())
            .first;
  }
  Description gemm(handle_.get(), context, op);
  gemm.run(gemm.allows(known->second) ? known->second : gemm.best_algorithm());
}

}  // namespace onefit::cuda
