#include "model/forward.h"

namespace onefit {
namespace {

Value& run_layer(Tape& tape, Value& input, int index) {
  const LayerSpec& layer = tape.model().spec().layers[index];
  const auto module = [&](Role role) { return tape.model().find(role, index); };

  // h + out(mix(h)), with the norm at the start of the branch or after the sum.
  const auto residual = [&](Value& stream, Role norm, const auto& mix, Role out) -> Value& {
    return tape.block(stream, false, [&](Value& h) -> Value& {
      if (layer.norm_first) return tape.add_linear(h, *module(out), mix(h, module(norm)), out == Role::mlp_out);
      return tape.norm(*module(norm), tape.add_linear(h, *module(out), mix(h, nullptr), false), true);
    });
  };
  const auto attention = [&](Value& x, const Module* norm) -> Value& {
    Value& qkv = tape.linear(*module(Role::qkv), x, norm);
    if (module(Role::query_norm) == nullptr) return tape.attend(qkv, index);
    return tape.attend(tape.norm_heads(*module(Role::query_norm), *module(Role::key_norm), qkv, layer.heads), index);
  };
  const auto mlp = [&](Value& x, const Module* norm) -> Value& {
    return tape.linear(*module(Role::mlp_in), x, norm, &layer);
  };

  Value& attended = residual(input, Role::attention_norm, attention, Role::attention_out);
  return residual(attended, Role::mlp_norm, mlp, Role::mlp_out);
}

}  // namespace

Value& forward(Tape& tape, int64_t recomputed_layers) {
  const Model& model = tape.model();
  Value* h = &tape.embed_tokens(*model.find(Role::embedding));
  if (const Module* widen = model.find(Role::project_in)) h = &tape.linear(*widen, *h);
  if (const Module* table = model.find(Role::positions)) tape.add_positions(*table, *h);
  for (int layer = 0; layer < std::ssize(model.spec().layers); ++layer) {
    h = &tape.block(*h, layer < recomputed_layers,
                    [&tape, layer](Value& x) -> Value& { return run_layer(tape, x, layer); });
  }
  h = &tape.select_wanted(*h);
  if (const Module* norm = model.find(Role::final_norm)) h = &tape.norm(*norm, *h, true);
  if (const Module* narrow = model.find(Role::project_out)) h = &tape.linear(*narrow, *h);
  return *h;
}

}  // namespace onefit
