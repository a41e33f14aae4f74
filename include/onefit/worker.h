#pragma once

namespace onefit {

/// The whole of the program `onefit_worker`: serves one rank of a run on several devices, as its environment says, and
/// ends the process with that run. Returns, with an exit status, only if it cannot begin.
int run_worker();

}  // namespace onefit
