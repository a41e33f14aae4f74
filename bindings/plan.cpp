#include "common.h"

namespace onefit::bindings {

void bind_plan(nb::module_& module) {
  {
    using Bound = DevicePlan;
    nb::class_<Bound>(module, "DevicePlan")
        .def_ro(FIELD(arena), nb::rv_policy::copy)
        .def_ro(FIELD(overhead), nb::rv_policy::copy)
        .def_ro(FIELD(total), nb::rv_policy::copy)
        .def_ro(FIELD(minimum), nb::rv_policy::copy)
        .def_ro(FIELD(budget), nb::rv_policy::copy)
        .def_ro(FIELD(parts), nb::rv_policy::copy)
        .def_ro(FIELD(phases), nb::rv_policy::copy);
  }
  {
    using Bound = Plan;
    nb::class_<Bound>(module, "Plan")
        .def_ro(FIELD(fits), nb::rv_policy::copy)
        .def_ro(FIELD(host), nb::rv_policy::copy)
        .def_ro(FIELD(settings), nb::rv_policy::copy)
        .def_ro(FIELD(devices), nb::rv_policy::copy)
        .def_ro(FIELD(estimates), nb::rv_policy::copy)
        .def("table", &Plan::table);
  }
  {
    using Bound = DeviceUsage;
    nb::class_<Bound>(module, "DeviceUsage")
        .def_ro(FIELD(arena), nb::rv_policy::copy)
        .def_ro(FIELD(peak), nb::rv_policy::copy)
        .def_ro(FIELD(overhead), nb::rv_policy::copy)
        .def_ro(FIELD(others), nb::rv_policy::copy)
        .def_ro(FIELD(parts), nb::rv_policy::copy);
  }
  {
    using Bound = Process;
    nb::class_<Bound>(module, "Process")
        .def_ro(FIELD(pid), nb::rv_policy::copy)
        .def_ro(FIELD(name), nb::rv_policy::copy)
        .def_ro(FIELD(bytes), nb::rv_policy::copy);
  }
  {
    using Bound = DeviceInfo;
    nb::class_<Bound>(module, "DeviceInfo")
        .def_ro(FIELD(name), nb::rv_policy::copy)
        .def_ro(FIELD(description), nb::rv_policy::copy)
        .def_ro(FIELD(total), nb::rv_policy::copy)
        .def_ro(FIELD(free), nb::rv_policy::copy)
        .def_ro(FIELD(others), nb::rv_policy::copy);
  }
  module.def("list_devices", &list_devices);
  module.def("list_targets", &list_targets);
  module.def("format_bytes", &format_bytes);
}

}  // namespace onefit::bindings
