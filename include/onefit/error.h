#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "onefit/plan.h"

namespace onefit {

/// A failure that the user can mend. The text names the file, row, tensor or option, and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The run needs more memory than it may take. Thrown before any weight is read.
class DoesNotFit : public Error {
 public:
  DoesNotFit(const std::string& message, Plan plan) : Error(message), plan_(std::move(plan)) {}

  /// The smallest plan that was found.
  const Plan& plan() const { return plan_; }

 private:
  Plan plan_;
};

}  // namespace onefit
