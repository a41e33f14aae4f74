// Keeping a family's activations within fp16's range.
#pragma once

namespace onefit {

struct ModelSpec;

/// Activations that only norms read are held divided by a power of two. A norm, with its epsilon scaled to match, gives
/// the same result from them, so only the range changes.
struct Headroom {
  float stream = 1;  ///< Of the residual stream. Each branch must start and end with a norm.
  float mlp = 1;     ///< Of the product and the output of each MLP that ends with a norm.
};

/// Sets the scales of the embedding, the norms and the MLPs, in place of any earlier ones.
void set_headroom(ModelSpec& spec, Headroom headroom);

/// Ends an error about results that are not finite.
constexpr const char* kOverflowAdvice =
    "Either a weight is NaN, or the model computes in float16 and an activation has passed 65,504. For that, set "
    "dtype=\"bfloat16\" or, on a card with no bfloat16, dtype=\"float32\".";

}  // namespace onefit
