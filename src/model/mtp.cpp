#include "model/mtp.h"

#include "base/json.h"
#include "model/families/families.h"
#include "nn/norm.h"
#include "ops/ops.h"

namespace onefit {

ModelSpec read_mtp_spec(const ModelSpec& model, int64_t max_model_len) {
  Json fields = Json::parse(model.config);
  const std::string type = fields.value("model_type", "");
  require(type.starts_with("qwen3_5"),
          "speculative_config: the method \"mtp\" is built for Qwen3.5, and this model is a ", type,
          ". Use \"ngram\" or \"draft_model\".");
  fields["num_hidden_layers"] = 1;
  fields["layer_types"] = Json::array({"full_attention"});
  ModelSpec spec = describe_family(JsonFile("config.json", fields), Task::language, max_model_len);
  spec.tied = false;
  spec.table.pop_back();
  for (ModuleSpec& module : spec.table) {
    for (Slice& slice : module.slices) slice.name.replace(0, slice.name.find('.'), "mtp");
  }
  spec.project_in = 0;
  spec.table.front() = {ModuleKind::linear, {{"mtp.fc", spec.hidden_size}}, 2 * spec.hidden_size};
  const TableWriter writer{spec.table, "mtp.", spec.hidden_size, spec.table[*spec.final_norm].norm};
  for (const char* name : {"pre_fc_norm_embedding", "pre_fc_norm_hidden"}) writer.add_norm(name);
  for (Sublayer& sublayer : spec.layers.front()) sublayer.index += model.layers.back().back().index + 1;
  return spec;
}

Tensor mtp_inputs(const Model& model, const Model& head, const Tensor& next_tokens, const Tensor& hidden,
                  int64_t capacity) {
  Device& device = model.device();
  const int64_t cols = hidden.cols;
  const Tensor inputs = device.arena().take(Purpose::activations, hidden.dtype, capacity, 2 * cols).head(hidden.rows);
  const Arena::Scope scope(device.arena());
  Tape tape(device, {hidden.dtype, capacity, 0}, false);
  const NnContext context{device, tape, {}};
  const ModuleId norms = head.modules().size() - 2;
  Value& embedded = embed_tokens(context, model.embedding(), model.spec().lookup, next_tokens, {});
  device.run(Copy{inputs.col_range(0, cols), norm(context, head[norms], embedded, true).data});
  device.run(Copy{inputs.col_range(cols, cols), norm(context, head[norms + 1], tape.make(hidden, false)).data});
  return inputs;
}

}  // namespace onefit
