#pragma once

#include "ops/cards.h"

namespace onefit {

struct Op;

/// The estimated time of an op whose tensors lie on the device, of which each kernel takes `launch_seconds` to start,
/// to fill the card and to drain it.
double op_seconds(const Op& op, const Target& target, const Speeds& speeds, double launch_seconds);

}  // namespace onefit
