#include "model/ffn/per_layer_input.h"

#include <cmath>
#include <numbers>

#include "model/branch.h"
#include "nn/norm.h"
#include "ops/ops.h"

namespace onefit {

PerLayerEmbedding PerLayerEmbedding::add(const TableWriter& writer, int64_t vocabulary, int64_t layers, int64_t width,
                                         int32_t padding_token) {
  constexpr float kOfEachPart = 1 / std::numbers::sqrt2_v<float>;
  const PerLayerEmbedding own{
      .table = writer.add({ModuleKind::embedding, {{"embed_tokens_per_layer", vocabulary}}, layers * width}),
      .projection = writer.add_linear({{"per_layer_model_projection", layers * width}}, writer.hidden_size),
      .norm = writer.add_norm("per_layer_projection_norm", width),
      .lookup = {.scale = kOfEachPart * std::sqrt(static_cast<float>(width)), .padding_token = padding_token}};
  NormSpec& norm = writer.table[own.norm].norm;
  // transformers divides the projection by the root of the hidden size, which a norm feels only through its epsilon.
  norm.epsilon *= static_cast<float>(writer.hidden_size);
  norm.output_scale = kOfEachPart;
  return own;
}

Value& PerLayerEmbedding::forward(const NnContext& context, const Model& model, const Tensor& tokens,
                                  Value& embedded) const {
  Value& inputs =
      context.tape.block(embed_tokens(context, model[table], lookup, tokens, {}), [&](Value& rows) -> Value& {
        return add_normed(context, rows, model[norm], linear(context, model[projection], {embedded}));
      });
  inputs.grad = inputs.data;
  return inputs;
}

PerLayerInput PerLayerInput::add(const TableWriter& writer, int64_t width, Activation activation) {
  return {writer.add_linear({{"per_layer_input_gate", width}}, writer.hidden_size),
          writer.add_linear({{"per_layer_projection", writer.hidden_size}}, width), activation};
}

Value& PerLayerInput::forward(const Branch& branch) const {
  const NnContext& context = branch.context;
  Tape& tape = context.tape;
  const Value& all = *branch.shared.per_layer_inputs;
  Value& gates = linear(context, branch.model[gate], branch.input());
  const int64_t rows = gates.data.rows;
  const int64_t width = gates.data.cols;
  const Tensor own =
      all.data.row_range(tape.first_row(), rows).col_range(branch.model[gate].spec->layer * width, width);
  Value& gated =
      tape.make(tape.is_recording() ? tape.take(rows, width) : gates.data, gates.wants_grad || all.wants_grad);
  const Glu op{gated.data, own, gates.data, 0, activation, 1 / branch.model.spec().lookup.stream_scale};
  context.device.run(op);
  tape.record(gated, {&gates}, [op, &context, &gates, &gated] {
    Tape::gradient_over(gates);
    context.device.run(GluBackward{op.in, gated.grad, op});
  });
  return branch.output(out, gated);
}

}  // namespace onefit
