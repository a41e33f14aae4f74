#pragma once

#include "engine/job.h"

namespace onefit {

/// Throws DoesNotFit with the shortfall, who else holds memory, and the changes that would fit, each checked by
/// planning it.
[[noreturn]] void refuse_plan(const Job& job, const Plan& plan);

/// Throws DoesNotFit for a plan that did fit, when the device can no longer give its first `bytes`.
[[noreturn]] void refuse_commit(const Job& job, Plan plan, int64_t bytes);

}  // namespace onefit
