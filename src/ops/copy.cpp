#include "ops/copy.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

OpInfo op_info(const Fill& op, const Target& /*target*/) { return {op.out.contiguous(), kNoWorkspace, kLaunchOnly}; }

OpInfo op_info(const FillRandom& op, const Target& /*target*/) {
  return {is_float(op.out.dtype), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Copy& op, const Target& /*target*/) {
  const bool valid = is_float(op.out.dtype) ? is_float(op.in.dtype) && same_shape(op.out, op.in)
                                            : alike(op.out, op.in) && op.scale == 1 && !op.add;
  return {valid, kNoWorkspace, {op.out.bytes() + op.in.bytes()}};
}

OpInfo op_info(const FlagOverflow& op, const Target& /*target*/) {
  return {indexes(op.flag, 1) && op.in.dtype == DType::f16, kNoWorkspace, kLaunchOnly};
}

/// The dry back end keeps a timeline of its own for the link.
OpInfo op_info(const Transfer& op, const Target& /*target*/) {
  return {op.out.bytes() == op.in.bytes() && op.out.contiguous() && op.in.contiguous(), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const AwaitTransfers& /*op*/, const Target& /*target*/) { return {true, kNoWorkspace, kLaunchOnly}; }

OpInfo op_info(const GatherRows& op, const Target& /*target*/) {
  return {op.out.cols == op.table.cols && indexes(op.indices, op.out.rows), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const ScatterRows& op, const Target& /*target*/) {
  return {op.in.cols == op.table.cols && indexes(op.indices, op.in.rows), kNoWorkspace, kLaunchOnly};
}

}  // namespace onefit
