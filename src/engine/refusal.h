#pragma once

#include "engine/job.h"

namespace onefit {

/// Counts `host_reserve` in the plan, or throws DoesNotFit if its device has not that much free.
void set_reserve_aside(const EngineOptions& options, Plan& plan);

/// Throws DoesNotFit with the shortfall, who else holds memory, and the changes that would fit, each checked by
/// planning it.
[[noreturn]] void refuse_plan(const Job& job, const Plan& plan);

/// Throws DoesNotFit for a plan that did fit, when the device can no longer give its first `bytes`.
[[noreturn]] void refuse_commit(const Job& job, Plan plan, int64_t bytes);

}  // namespace onefit
