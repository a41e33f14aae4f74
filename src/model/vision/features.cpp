#include "model/vision/features.h"

#include "ops/ops.h"

namespace onefit {

void merge_images(const NnContext& context, const ImageFeatures& images, Value& embedded) {
  Device& device = context.device;
  const Tensor values = images.values.col_range(0, embedded.data.cols);
  device.run(GatherRows{embedded.data, values, images.sources});
  const bool trains_table = embedded.wants_grad;
  embedded.wants_grad = trains_table || static_cast<bool>(images.rows);
  context.tape.record(embedded, {}, [=, &device, &images, &embedded] {
    if (images.rows) device.run(GatherRows{values, embedded.grad, images.rows});
    if (!trains_table) return;
    // The table had no part in these rows.
    const Arena::Scope scope(device.arena());
    const Tensor zeros = device.arena().take(Purpose::activations, values.dtype, 1, values.cols);
    device.run(Fill{zeros});
    device.run(GatherRows{embedded.grad, {zeros.data, zeros.dtype, values.rows, zeros.cols, 0}, images.sources});
  });
}

void add_deepstack(const NnContext& context, const ImageFeatures& images, int layers, Value& stream) {
  const int64_t hidden = stream.data.cols;
  if (layers * hidden >= images.values.cols) return;
  const Tensor values = images.values.col_range(layers * hidden, hidden);
  context.device.run(GatherRows{stream.data, values, images.sources, true});
  if (!images.rows) return;
  context.tape.record(stream, {}, [values, &context, &images, &stream] {
    context.device.run(GatherRows{values, stream.grad, images.rows});
  });
}

}  // namespace onefit
