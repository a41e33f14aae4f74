#include <pthread.h>

#include "common.h"

namespace onefit::bindings {
namespace {

/// Errors reach Python as the classes of `onefit.errors`, which Python code raises too.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto python_class = [](const char* name) { return nb::getattr(nb::module_::import_("onefit.errors"), name); };
  try {
    std::rethrow_exception(thrown);
  } catch (const DoesNotFit& error) {
    const nb::object type = python_class("DoesNotFit");
    PyErr_SetObject(type.ptr(), type(error.what(), Plan(error.plan())).ptr());
  } catch (const Error& error) {
    PyErr_Format(python_class("OnefitError").ptr(), "%s", error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    PyErr_Format(python_class("OnefitError").ptr(), "%s", error.what());
  }
}

}  // namespace
}  // namespace onefit::bindings

NB_MODULE(_core, module) {
  // What the parent's threads held is never released in a forked child.
  pthread_atfork(nullptr, nullptr, [] { nanobind::set_leak_warnings(false); });
  nanobind::register_exception_translator(onefit::bindings::translate);
  onefit::bindings::bind_plan(module);
  onefit::bindings::bind_images(module);
  onefit::bindings::bind_engine(module);
  onefit::bindings::bind_service(module);
  onefit::bindings::bind_trainer(module);
}
