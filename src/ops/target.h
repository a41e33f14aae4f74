#pragma once

#include <cstdint>
#include <string>

#include "base/tensor.h"

namespace onefit {

/// All that a plan needs to know of a device, so that any machine can plan for any other.
struct Target {
  std::string name;
  int sm = 0;          ///< Compute capability times ten; zero for the CPU.
  int processors = 1;  ///< SMs, or CPU threads.
  int64_t memory = 0;
  int process_groups = 0;    ///< That it runs collectives in.
  bool lacks_sm90a = false;  ///< The build has none of the kernels that only Hopper runs.

  bool is_gpu() const { return sm > 0; }
  bool has_bf16() const { return sm >= 80; }

  /// What the context, the libraries and their kernels hold outside the arena.
  int64_t overhead() const;
};

/// One of `list_targets()`.
Target named_target(const std::string& name);

}  // namespace onefit
