#include "ops/collective.h"

namespace onefit {

/// The dry back end charges for the link itself.
OpInfo op_info(const Collective& op, const Target& /*target*/) {
  const bool sums = op.kind == CollectiveKind::all_reduce || op.kind == CollectiveKind::reduce;
  const bool valid =
      op.data.contiguous() && (!sums || is_float(op.data.dtype)) &&
      (op.kind != CollectiveKind::all_gather || (op.in.contiguous() && op.data.bytes() % op.in.bytes() == 0));
  return {valid, kNoWorkspace, kLaunchOnly};
}

}  // namespace onefit
