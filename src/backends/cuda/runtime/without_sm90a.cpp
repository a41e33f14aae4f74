// Stands in for the *_sm90a.cu files in a build without that architecture, where `select_kernel` names none of them.
#include "backends/cuda/attention/attention.h"
#include "backends/cuda/fp8/fp8.h"
#include "backends/cuda/gemm/gemm.h"
#include "backends/cuda/moe/moe.h"
#include "backends/cuda/quant/linear.h"

namespace onefit::cuda {
namespace {

void absent() { expect(false, "a build for sm_90a"); }

}  // namespace

void run_gemv_sm90a(const Context& /*context*/, const FusedLinear& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const FusedLinear& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const MatMul& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const GemmEpilogue<Activate>& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const GemmEpilogue<ActivateBackward>& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const GemmEpilogue<Rope>& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const GemmEpilogue<NormRope>& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const FourBitPass& /*pass*/) { absent(); }
void run_split_sm90a(const Context& /*context*/, const Fp8Gemm& /*gemm*/) { absent(); }
void run_persistent_sm90a(const Context& /*context*/, const Fp8Gemm& /*gemm*/, const Fp8MatMul& /*op*/,
                          bool /*fuses*/) {
  absent();
}
void run_sm90a(const Context& /*context*/, const Forward& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const AttentionBackward& /*op*/) { absent(); }
void run_sm90a(const Context& /*context*/, const GroupedGemm& /*op*/, const Tensor& /*panel*/) { absent(); }
void run_sm90a(const Context& /*context*/, const GroupedGemm& /*op*/, const Tensor& /*panel*/,
               const GroupedGlu& /*epilogue*/) {
  absent();
}
void run_sm90a(const Context& /*context*/, const GroupedGemm& /*op*/, const Tensor& /*panel*/,
               const GroupedGluBackward& /*epilogue*/) {
  absent();
}

}  // namespace onefit::cuda
