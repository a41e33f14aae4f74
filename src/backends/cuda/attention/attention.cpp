// Dispatch of the attention ops.
#include "backends/cuda/attention/attention.h"

namespace onefit::cuda {
namespace {

template <class Problem>
void run_with(AttentionKernel kernel, const Context& context, const Problem& op) {
  switch (kernel) {
    case AttentionKernel::generic:
      return run_generic(context, op);
    case AttentionKernel::flash:
      return run_flash(context, op);
    case AttentionKernel::sm90a:
      return run_sm90a(context, op);
  }
}

}  // namespace

void run(const Context& context, const Attention& op) {
  run_with(select_kernel(op, context.target, context.build), context, Forward{op});
}

void run(const Context& context, const PagedPrefill& op) {
  const Attention attention{.out = op.out,
                            .q = op.q,
                            .sequences = op.sequences,
                            .heads = op.heads,
                            .sinks = op.sinks,
                            .lookahead = op.lookahead};
  run_with(select_kernel(op, context.target, context.build), context,
           Forward{attention, op.cache, op.positions, op.page_starts, op.pages});
}

void run(const Context& context, const AttentionBackward& op) {
  const AttentionKernel kernel = select_kernel(op, context.target, context.build);
  run_with(kernel, context, op);
  if (op.rope) run(context, rope_alone(*op.rope, op.d_k, op.d_k, true));
  if (kernel != AttentionKernel::generic && fuses_query_norm(op)) return run_after_queries(context, *op.norm_rope);
  if (op.norm_rope) run(context, *op.norm_rope);
}

void run(const Context& context, const PagedAttention& op) {
  select_kernel(op) == AttentionKernel::flash ? run_flash(context, op) : run_generic(context, op);
}

}  // namespace onefit::cuda
