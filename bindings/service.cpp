#include "common.h"

namespace onefit::bindings {

// A request may hold Python functions, whose copies take Python's lock while the service has its own. So no call here
// waits for that one with Python's held.
void bind_service(nb::module_& module) {
  {
    using Bound = Update;
    nb::class_<Bound>(module, "Update")
        .def_ro(FIELD(request))
        .def_ro(FIELD(index))
        .def_ro(FIELD(gained))
        .def_ro(FIELD(prompt_logprobs), nb::rv_policy::copy)
        .def_ro(FIELD(cached_tokens));
  }
  {
    using Bound = ServiceLoad;
    nb::class_<Bound>(module, "ServiceLoad")
        .def_ro(FIELD(running))
        .def_ro(FIELD(waiting))
        .def_ro(FIELD(held_pages))
        .def_ro(FIELD(most_pages))
        .def_ro(FIELD(draft_tokens))
        .def_ro(FIELD(accepted_tokens))
        .def_ro(FIELD(preemptions));
  }
  using Bound = Service;
  nb::class_<Bound>(module, "Service")
      .def(nb::init<const Engine&>(), WithoutGil())
      .def(FIELD(submit), WithoutGil())
      .def(FIELD(cancel), WithoutGil())
      .def(FIELD(take_updates), WithoutGil())
      .def(FIELD(descriptor))
      .def(FIELD(load), WithoutGil())
      .def(FIELD(failure), WithoutGil())
      .def(FIELD(run), WithoutGil())
      .def(FIELD(pause), WithoutGil())
      .def(FIELD(run_for), WithoutGil())
      .def(FIELD(stop), WithoutGil());
}

}  // namespace onefit::bindings
