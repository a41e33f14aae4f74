// Shared by the binding files. Python sees the public headers under their own names.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "onefit/onefit.h"

/// The name and member pointer of a field of the class that `Bound` names at that place.
#define FIELD(name) #name, &Bound::name

namespace onefit::bindings {

namespace nb = nanobind;

/// Every call that can wait for the engine's lock lets go of Python's, since its holder may be in a Python hook.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// Copies that Python does not own.
Images share(std::vector<Image> images);

void bind_plan(nb::module_& module);
void bind_images(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_service(nb::module_& module);
void bind_trainer(nb::module_& module);

}  // namespace onefit::bindings
