#include "model/headroom.h"

#include "model/spec.h"

namespace onefit {

void set_headroom(ModelSpec& spec, Headroom headroom) {
  const float stream = 1 / headroom.stream;
  spec.lookup.stream_scale = stream;
  bool only_norms_meet_stream = spec.final_norm && !spec.positions && !spec.project_in;
  if (spec.final_norm) spec.table[*spec.final_norm].norm.input_scale = stream;
  if (spec.per_layer) spec.table[spec.per_layer->norm].norm.input_scale = stream;
  for (Layer& layer : spec.layers) {
    for (Sublayer& sublayer : layer) {
      // The branch that gates a per-layer input has no norm, and undoes the scale itself.
      if (!sublayer.norm_first || !sublayer.out_norm || !(sublayer.norm || spec.per_layer)) {
        only_norms_meet_stream = false;
        continue;
      }
      if (sublayer.norm) spec.table[*sublayer.norm].norm.input_scale = stream;
      NormSpec& last = spec.table[*sublayer.out_norm].norm;
      last.output_scale = stream;
      const auto scale_product = [&](auto& kind) {
        if constexpr (requires { kind.set_headroom(spec.table, headroom); }) kind.set_headroom(spec.table, headroom);
        if constexpr (requires { kind.product_scale; }) {
          if (!spec.table[kind.out].bias) last.input_scale = kind.product_scale = 1 / headroom.mlp;
        }
      };
      std::visit(scale_product, sublayer.kind);
    }
  }
  expect(stream == 1 || only_norms_meet_stream, "norms at both ends of every branch of a scaled stream");
}

}  // namespace onefit
