// Every op that a back end runs. Only code that runs ops includes this; a header takes the family that it names.
#pragma once

#include <string>
#include <variant>

#include "ops/attention.h"
#include "ops/bnb4.h"
#include "ops/clamp.h"
#include "ops/collective.h"
#include "ops/copy.h"
#include "ops/delta_net.h"
#include "ops/elementwise.h"
#include "ops/epilogue.h"
#include "ops/experts.h"
#include "ops/fp8_gemm.h"
#include "ops/gemm.h"
#include "ops/glu.h"
#include "ops/int4.h"
#include "ops/logits.h"
#include "ops/lora.h"
#include "ops/norm.h"
#include "ops/norm_rope.h"
#include "ops/optimizer.h"
#include "ops/short_conv.h"

namespace onefit {

using OpVariant =
    std::variant<Fill, FillRandom, Copy, FlagOverflow, Transfer, AwaitTransfers, Bnb4Quantize, Bnb4QuantizeScales,
                 Bnb4Dequantize, SoftCap, GatherRows, ScatterRows, SumRows, Dropout, DropoutMatMul, LoraExpandBackward,
                 MatMul, KeepRanks, Fp8Quantize, Fp8Dequantize, Fp8MatMul, FusedLinear, Norm, NormBackward, Activate,
                 ActivateBackward, Rope, Attention, AttentionBackward, PagedPrefill, PagedAttention, ScoreLogits,
                 ScoreDivergence, TopLogits, EditLogits, MaskLogits, Sample, SumSquares, AdamW, Collective,
                 Bnb4DequantizeScales, Int4PackCodes, Int4PackScales, Int4PackZeros, Int4Quantize, Int4Dequantize,
                 SummarizeShard, ScoreShard, SquareRows, Power, Multiply, GemmEpilogue<Activate>,
                 GemmEpilogue<ActivateBackward>, GemmEpilogue<Rope>, GemmEpilogue<NormRope>, ShortConv,
                 ShortConvBackward, GatedDeltaNet, GatedDeltaNetBackward, NormRope, NormRopeBackward, Glu, GluBackward,
                 Route, CountRouting, BalancingLoss, RouteBackward, FusedRouter, Experts, ExpertsBackward, CacheExperts,
                 DequantizeExperts, Clamp, ClampBackward>;

/// A struct, so that headers can declare it.
struct Op : OpVariant {
  using OpVariant::OpVariant;
};

OpInfo info_of(const Op& op, const Target& target);

/// The op's name, and its arguments in the order of their fields.
/// A tensor reads `bfloat16[rows, cols; stride]@address`.
std::string format_op(const Op& op);

}  // namespace onefit
