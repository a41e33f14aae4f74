// Which kernel each card runs for the shapes of real models. Nothing here needs a GPU.
#include "ops/kernel_selection.h"

#include <gtest/gtest.h>

#include "ops/attention_tiles.h"

namespace onefit::test {
namespace {

const Target kH100 = named_target("h100");
const Target kA100 = named_target("a100-80gb");
const Target kT4 = named_target("t4");
/// Built for 80-virtual.
constexpr KernelBuild kPortable{.capability = 80, .sm90a = false};

/// At an aligned address that is never read.
Tensor shape(int64_t rows, int64_t cols, DType dtype = DType::bf16) {
  return {reinterpret_cast<std::byte*>(kMiB), dtype, rows, cols, cols};
}

Tensor misaligned(Tensor t) {
  t.data += size_of(t.dtype);
  return t;
}

MatMul gemm(int64_t m, int64_t n, int64_t k) { return {shape(m, n), shape(m, k), shape(n, k)}; }

Rope rope(int64_t tokens, const Heads& heads, int64_t pairs) {
  return {.out = shape(tokens, heads.query_cols() + 2 * heads.kv_cols()),
          .positions = shape(tokens, 1, DType::i32),
          .frequencies = shape(1, pairs, DType::f32),
          .heads = heads};
}

/// In training, with sequences of one length.
Attention attention(const Heads& heads, DType dtype = DType::bf16, int64_t sequences = 16, int64_t length = 1024) {
  const int64_t tokens = sequences * length;
  const Tensor q = shape(tokens, heads.query_cols(), dtype), kv = shape(tokens, heads.kv_cols(), dtype);
  return {q, shape(tokens, heads.query, DType::f32), q, kv, kv, {.limits = {sequences, tokens, length}}, heads};
}

AttentionBackward backward(const Attention& op) { return {op.q, op.k, op.v, op.out, op}; }

PagedAttention paged(const Heads& heads, DType dtype = DType::bf16) {
  return {.q = shape(4, heads.query_cols(), dtype), .cache = shape(100, heads.page_size(), dtype), .heads = heads};
}

TEST(KernelSelection, Fp8RunsOnHopperAndAda) {
  const Target ada = named_target("l40s");
  EXPECT_EQ(select_fp8_kernel(DType::bf16, kH100), Fp8Kernel::split);
  EXPECT_EQ(select_fp8_kernel(DType::bf16, kH100, kPortable), Fp8Kernel::mma);
  EXPECT_EQ(select_fp8_kernel(DType::f16, ada), Fp8Kernel::mma);
  EXPECT_EQ(select_fp8_kernel(DType::bf16, kA100), Fp8Kernel::widening);
  EXPECT_EQ(select_fp8_kernel(DType::f16, kT4), Fp8Kernel::widening);
  EXPECT_EQ(select_kernel(Fp8MatMul{gemm(8192, 4096, 4096), {}}, kH100), Fp8Kernel::persistent);
  EXPECT_EQ(select_kernel(Fp8MatMul{gemm(256, 4096, 4096), {}}, kH100), Fp8Kernel::split);
  EXPECT_EQ(select_kernel(Fp8MatMul{gemm(8192, 4096, 4096), {}}, ada), Fp8Kernel::mma);
}

TEST(KernelSelection, OnlyHopperHasGemmsOfItsOwn) {
  const MatMul head = gemm(2048, 151936, 896);
  EXPECT_EQ(select_kernel(head, kH100), GemmKernel::sm90a);
  EXPECT_EQ(select_kernel(head, kH100, {.sm90a = false}), GemmKernel::cublaslt);
  EXPECT_EQ(select_kernel(head, kA100), GemmKernel::cublaslt);
  EXPECT_EQ(select_kernel(gemm(1024, 151936, 896), kH100), GemmKernel::cublaslt);
  EXPECT_EQ(select_kernel(gemm(1025, 151936, 896), kH100), GemmKernel::sm90a) << "M goes by its power of two";
  EXPECT_EQ(select_kernel(gemm(2048, 9728, 896), kH100), GemmKernel::cublaslt);

  MatMul lora_a = gemm(64, 16, 896);
  EXPECT_EQ(select_kernel(lora_a, kH100), GemmKernel::cublaslt) << "it reads `b` before the PDL wait";
  lora_a.b_is_ready = true;
  EXPECT_EQ(select_kernel(lora_a, kH100), GemmKernel::skinny);
  EXPECT_EQ(select_kernel(lora_a, kH100, {.sm90a = false}), GemmKernel::skinny);
  EXPECT_EQ(select_kernel(lora_a, kH100, kPortable), GemmKernel::cublaslt);
  EXPECT_EQ(select_kernel(lora_a, kA100), GemmKernel::cublaslt);
  lora_a.batch_invariant = true;
  EXPECT_EQ(select_kernel(lora_a, kH100), GemmKernel::cublaslt) << "it splits K";
}

TEST(KernelSelection, BlackwellHasClustersButNoWgmma) {
  MatMul lora_a = gemm(64, 16, 896);
  lora_a.b_is_ready = true;
  const ScoreLogits scoring{.logits = shape(512, 151936), .weights = shape(512, 1, DType::f32)};
  for (const Target& card : {named_target("b200"), named_target("rtx5090")}) {
    const KernelBuild build{.capability = card.sm, .sm90a = false};
    EXPECT_EQ(select_kernel(gemm(2048, 151936, 896), card, build), GemmKernel::cublaslt);
    EXPECT_EQ(select_kernel(attention({32, 8, 128}), card, build), AttentionKernel::flash);
    EXPECT_EQ(select_kernel(lora_a, card, build), GemmKernel::skinny);
    EXPECT_EQ(select_kernel(lora_a, card, kPortable), GemmKernel::cublaslt);
    EXPECT_EQ(select_kernel(scoring, card, build), LogprobKernel::cluster);
  }
}

TEST(KernelSelection, Fp16HasTheFusedKernelsOfDecodingButNotHoppersGemm) {
  const auto half = [](int64_t rows, int64_t cols) { return shape(rows, cols, DType::f16); };
  EXPECT_TRUE(can_fuse(kT4, FusedLinear{half(8, 896), half(8, 896), half(896, 896)}));
  EXPECT_EQ(select_kernel(MatMul{half(2048, 151936), half(2048, 896), half(151936, 896)}, kH100), GemmKernel::cublaslt);
}

// With the shapes by which the op tests mean to reach the sm_90a kernel.
TEST(KernelSelection, EpiloguesAreFusedIntoLargePlainGemms) {
  const auto swiglu = [](int64_t m, Activation function = Activation::silu) {
    return GemmEpilogue<Activate>{gemm(m, 8176, 328), {shape(m, 4088), shape(m, 8176), function}};
  };
  EXPECT_EQ(select_kernel(swiglu(2300), kH100), EpilogueKernel::sm90a);
  EXPECT_EQ(select_kernel(swiglu(2300), kH100, kPortable), EpilogueKernel::unfused);
  EXPECT_EQ(select_kernel(swiglu(2300), kA100), EpilogueKernel::unfused);
  EXPECT_EQ(select_kernel(swiglu(512), kH100), EpilogueKernel::unfused);
  EXPECT_EQ(select_kernel(swiglu(2300, Activation::gelu_tanh), kH100), EpilogueKernel::sm90a);
  EXPECT_EQ(select_kernel(swiglu(2300, Activation::gelu), kH100), EpilogueKernel::unfused);
  GemmEpilogue<Activate> biased = swiglu(2300);
  biased.gemm.bias = shape(1, 8176);
  EXPECT_EQ(select_kernel(biased, kH100), EpilogueKernel::unfused);

  const GemmEpilogue<ActivateBackward> gradient{{shape(2300, 4088), shape(2300, 328), shape(328, 4088), Form::nn},
                                                {shape(2300, 8176), shape(2300, 4088)}};
  EXPECT_EQ(select_kernel(gradient, kH100), EpilogueKernel::sm90a);

  const auto qkv = [](const Heads& heads, int64_t pairs) {
    const Rope epilogue = rope(2800, heads, pairs);
    return select_kernel(GemmEpilogue<Rope>{gemm(2800, epilogue.out.cols, 72), epilogue}, kH100);
  };
  EXPECT_EQ(qkv({16, 4, 128}, 64), EpilogueKernel::sm90a);
  EXPECT_EQ(qkv({16, 4, 128}, 32), EpilogueKernel::unfused) << "partial RoPE";
  EXPECT_EQ(qkv({14, 2, 64}, 32), EpilogueKernel::unfused) << "80 tiles leave most of the second wave of 66 idle";
}

TEST(KernelSelection, HopperFusesBatchesOfDecodingRows) {
  const auto linear = [](int64_t m, int64_t n, int64_t k) {
    return FusedLinear{shape(m, n), shape(m, k), shape(n, k)};
  };
  Target portable = kH100;
  portable.lacks_sm90a = true;
  EXPECT_TRUE(can_fuse(kH100, linear(64, 4096, 4096)));
  EXPECT_FALSE(can_fuse(kH100, linear(65, 4096, 4096)));
  EXPECT_FALSE(can_fuse(portable, linear(9, 4096, 4096)));
  EXPECT_FALSE(can_fuse(kA100, linear(9, 4096, 4096)));
  EXPECT_EQ(select_dense_kernel(linear(8, 4096, 4096), kH100), DenseLinearKernel::gemv);
  EXPECT_EQ(select_dense_kernel(linear(9, 4096, 4096), kH100), DenseLinearKernel::sm90a);
  EXPECT_EQ(select_dense_kernel(linear(8, 4096, 4096), portable), DenseLinearKernel::portable);

  FusedLinear wide = linear(40, 28672, 4096);
  EXPECT_EQ(select_tiling(wide, kH100).tokens, 64);
  EXPECT_EQ(select_tiling(wide, kH100).splits, 1);
  wide.addend = wide.out;
  EXPECT_EQ(select_tiling(wide, kH100).splits, 2) << "only a cluster's epilogue adds";
  EXPECT_EQ(select_tiling(linear(40, 1024, 3072), kH100).splits, kMaxDecodeSplits);
  for (const auto& [n, k] : {std::pair{4096, 14336}, {3584, 18944}, {8192, 8192}, {16384, 3072}, {16384, 2048}}) {
    const DecodeTiling tiling = select_tiling(linear(16, n, k), kH100);
    const int blocks = n / (64 * tiling.groups) * tiling.splits;
    EXPECT_GT(blocks, kH100.processors) << "long blocks leave no SM idle";
    EXPECT_LE(blocks, 2 * kH100.processors) << "and run in one wave";
  }
}

TEST(KernelSelection, Attention) {
  using enum AttentionKernel;
  struct Case {
    Heads heads;
    DType dtype;
    AttentionKernel on_hopper, elsewhere;
  };
  for (const auto& [heads, dtype, on_hopper, elsewhere] :
       {Case{{14, 2, 64}, DType::bf16, sm90a, flash},
        {{32, 8, 128, 4096}, DType::bf16, sm90a, flash},
        {{.query = 8, .kv = 4, .dim = 256, .score_cap = 50}, DType::bf16, sm90a, flash},
        {{.query = 32, .kv = 16, .dim = 128, .score_cap = 50}, DType::bf16, flash, flash},
        {{71, 1, 112}, DType::bf16, flash, flash},
        {{32, 4, 512}, DType::bf16, flash, flash},
        {{32, 8, 128}, DType::f16, flash, flash},
        {{32, 32, 100}, DType::bf16, generic, generic},
        {{32, 8, 128}, DType::f32, generic, generic}}) {
    SCOPED_TRACE(concat(heads.query, " heads of ", heads.dim, " in ", name_of(dtype)));
    const Attention op = attention(heads, dtype);
    const PagedAttention decoding = paged(heads, dtype);
    const auto expect_all = [&](AttentionKernel kernel, const Target& target, KernelBuild build) {
      EXPECT_EQ(select_kernel(op, target, build), kernel);
      EXPECT_EQ(select_kernel(backward(op), target, build), kernel);
      EXPECT_EQ(select_kernel(PagedPrefill{.q = op.q, .cache = decoding.cache, .heads = op.heads}, target, build),
                kernel);
    };
    expect_all(on_hopper, kH100, {});
    expect_all(elsewhere, kH100, kPortable);
    expect_all(elsewhere, dtype == DType::bf16 ? kA100 : kT4, {});
    EXPECT_EQ(select_kernel(decoding), elsewhere);
    EXPECT_EQ(has_flash_attention(dtype, heads), elsewhere == flash);
  }
  for (const int dim : {72, 80, 96}) {
    const Attention padded = attention({16, 16, dim});
    EXPECT_EQ(select_kernel(padded, kH100), flash);
    EXPECT_EQ(select_kernel(backward(padded), kH100), sm90a);
    EXPECT_EQ(select_kernel(backward(padded), kA100), flash);
  }
  Attention shifted = attention({14, 2, 64});
  shifted.q = misaligned(shifted.q);
  EXPECT_EQ(select_kernel(shifted, kH100), generic);
}

TEST(KernelSelection, AttentionTilesFitEachCardsSharedMemory) {
  for (const auto& [capability, kib] :
       {std::pair{75, 64}, {80, 99}, {86, 99}, {89, 99}, {90, 227}, {100, 227}, {120, 99}}) {
    const int64_t limit = shared_memory_limit(capability);
    EXPECT_EQ(limit, kib * kKiB);
    for (const int dim : {64, 96, 128, 256, 512}) {
      EXPECT_LE(forward_tiles(dim, limit).shared_bytes(dim), limit) << dim;
      EXPECT_LE(backward_tiles(dim, limit).shared_bytes(dim), limit) << dim;
    }
  }
}

TEST(KernelSelection, AClusterHoldsARowOfLogitsForItsGradient) {
  const auto scoring = [](int64_t vocabulary) {
    return ScoreLogits{.logits = shape(512, vocabulary), .weights = shape(512, 1, DType::f32)};
  };
  EXPECT_EQ(select_kernel(scoring(151936), kH100), LogprobKernel::cluster);
  EXPECT_EQ(select_kernel(scoring(151936), kH100, kPortable), LogprobKernel::block);
  EXPECT_EQ(select_kernel(scoring(151936), kA100), LogprobKernel::block);
  EXPECT_EQ(select_kernel(scoring(262208), kH100), LogprobKernel::block) << "too large for shared memory";
  EXPECT_EQ(select_kernel(ScoreLogits{.logits = shape(512, 151936)}, kH100), LogprobKernel::block);
}

}  // namespace
}  // namespace onefit::test
