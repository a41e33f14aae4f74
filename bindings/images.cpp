#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>

#include "common.h"

namespace onefit::bindings {
namespace {

std::vector<uint8_t> to_vector(const nb::bytes& bytes) {
  const auto* first = static_cast<const uint8_t*>(bytes.data());
  return {first, first + bytes.size()};
}

/// Bytes are copied, so that the engine never waits for Python's lock to read them.
std::function<std::vector<uint8_t>()> pixel_source(const nb::object& given) {
  if (nb::isinstance<nb::bytes>(given)) return [pixels = to_vector(nb::cast<nb::bytes>(given))] { return pixels; };
  return [read = nb::cast<std::function<nb::bytes()>>(given)] {
    const nb::gil_scoped_acquire gil;
    return to_vector(read());
  };
}

}  // namespace

Images share(std::vector<Image> images) {
  Images shared;
  for (Image& image : images) shared.push_back(std::make_shared<const Image>(std::move(image)));
  return shared;
}

void bind_images(nb::module_& module) {
  nb::class_<Image>(module, "Image")
      .def(
          "__init__",
          [](Image* place, int64_t height, int64_t width, int64_t tokens, std::string digest, const nb::object& pixels,
             std::function<void()> prefetch) {
            new (place) Image{height, width, tokens, std::move(digest), pixel_source(pixels), std::move(prefetch)};
          },
          nb::arg("height"), nb::arg("width"), nb::arg("tokens"), nb::arg("digest"), nb::arg("pixels"),
          nb::arg("prefetch").none() = nb::none());
  nb::class_<ImageTable>(module, "ImageTable")
      .def(nb::init<>())
      .def("add_row",
           [](ImageTable& table, std::vector<Image> images) { return table.add_row(share(std::move(images))); });
  using Bound = VisionOptions;
  nb::class_<Bound>(module, "VisionOptions")
      .def(nb::init<>())
      .def_rw(FIELD(pixel_scale))
      .def_rw(FIELD(pixel_shift))
      .def_rw(FIELD(max_image_tokens))
      .def_rw(FIELD(freeze_vision_tower))
      .def_rw(FIELD(freeze_multi_modal_projector))
      .def_rw(FIELD(table));
}

}  // namespace onefit::bindings
