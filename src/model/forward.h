#pragma once

#include "model/tape.h"

namespace onefit {

/// The one forward pass, from tokens to what the head reads for the wanted rows. A recording tape keeps nothing of the
/// first `recomputed_layers` but their inputs.
Value& forward(Tape& tape, int64_t recomputed_layers = 0);

}  // namespace onefit
