#include "model/branch.h"

#include "nn/norm.h"

namespace onefit {

Value& Branch::output(ModuleId out, Value& x) const {
  if (!sublayer.norm_first)
    return norm(context, model[*sublayer.norm], add_linear(context, stream, model[out], x, false), true);
  if (sublayer.out_norm) return add_normed(linear(context, model[out], {x}));
  return add_linear(context, stream, model[out], x, ends_block);
}

Value& Branch::add_normed(Value& x) const {
  return onefit::add_normed(context, stream, model[sublayer.out_norm.value()], x,
                            sublayer.factor ? model[*sublayer.factor].weight.matrix() : Tensor{}, next_norm);
}

}  // namespace onefit
