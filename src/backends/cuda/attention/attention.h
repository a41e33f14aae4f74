// The attention kernels. Each takes only the ops for which `select_kernel` names it, but for the generic one, which
// takes all.
#pragma once

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

/// What the forward kernels compute: an `Attention`, or a `PagedPrefill`, which has a cache in place of k and v, and no
/// `lse`.
struct Forward : Attention {
  Tensor cache{};
  Tensor positions{};
  Tensor page_starts{};
  Tensor pages{};
};

void run_generic(const Context& context, const Forward& op);
void run_flash(const Context& context, const Forward& op);
void run_sm90a(const Context& context, const Forward& op);

/// Whether the kernels on tensor cores apply the op's `norm_rope` to dQ as they round it.
bool fuses_query_norm(const AttentionBackward& op);

/// What is then left of it.
void run_after_queries(const Context& context, const NormRopeBackward& op);

/// These apply the op's `rope` to dQ, and leave dK to the caller.
void run_generic(const Context& context, const AttentionBackward& op);
void run_flash(const Context& context, const AttentionBackward& op);
void run_sm90a(const Context& context, const AttentionBackward& op);

void run_generic(const Context& context, const PagedAttention& op);
void run_flash(const Context& context, const PagedAttention& op);

}  // namespace onefit::cuda
