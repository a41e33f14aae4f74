#include "model/spec.h"

#include <algorithm>

#include "base/json.h"
#include "model/families.h"

namespace onefit {
namespace {

/// Fields by which other families and forks change the arithmetic. A config that turns one on is not what it says.
constexpr const char* kForeignFields[] = {
    "quantization_config",
    "quantization",
    "compression_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "query_pre_attn_scalar",
    "scale_emb",
    "scale_depth",
    "scale_embedding",
    "clip_qkv",
    "alibi",
    "use_qk_norm",
    "qk_layernorm",
    "parallel_attn",
    "use_parallel_residual",
    "rope_interleaved",
    "no_rope_layers",
    "num_local_experts",
    "num_experts",
    "dual_chunk_attention_config",
    "attention_chunk_size",
    "use_mrope",
    "use_bidirectional_attention",
};

void add_end_tokens(const JsonFile& config, std::vector<int32_t>& tokens) {
  if (!config.has("eos_token_id")) return;
  if (!config.object()["eos_token_id"].is_array()) return tokens.push_back(config.get<int32_t>("eos_token_id"));
  for (const int32_t token : config.get<std::vector<int32_t>>("eos_token_id")) tokens.push_back(token);
}

}  // namespace

int64_t ModuleSpec::rows() const {
  int64_t total = 0;
  for (const Slice& slice : slices) total += slice.rows;
  return total;
}

ModelSpec read_model_spec(const std::filesystem::path& folder, Task task) {
  const JsonFile config(folder / "config.json");
  ModelSpec spec;
  spec.config = config.object().dump();
  describe_family(config, task, spec);
  for (const char* field : kForeignFields) {
    if (config.is_on(field)) config.refuse(field, "it changes the arithmetic in a way that is not built");
  }
  if (!config.get("is_causal", true)) config.refuse("is_causal", "attention is always causal");
  for (const char* field : {"dropout", "attention_dropout", "layerdrop"}) {
    if (config.is_on(field))
      spec.notes.push_back(concat("The model's own ", field, " (", config.object()[field].dump(), ") stays off."));
  }

  const std::string dtype = config.get("dtype", config.get<std::string>("torch_dtype", "float32"));
  for (const DType known : {DType::bf16, DType::f16}) {
    if (dtype == name_of(known)) spec.declared_dtype = known;
  }

  add_end_tokens(config, spec.end_tokens);
  if (const auto path = folder / "generation_config.json"; exists(path)) {
    const JsonFile generation(path);
    spec.generation_config = generation.object().dump();
    add_end_tokens(generation, spec.end_tokens);
  }
  return spec;
}

void add_end_token(ModelSpec& spec, int32_t token) {
  // transformers generates by generation_config.json if there is one.
  std::string& text = spec.generation_config.empty() ? spec.config : spec.generation_config;
  Json fields = Json::parse(text);
  std::vector<int32_t> ends;
  add_end_tokens(JsonFile("config", fields), ends);
  if (std::ranges::find(ends, token) != ends.end()) return;
  ends.insert(ends.begin(), token);
  fields["eos_token_id"] = ends;
  text = fields.dump();
  spec.end_tokens.push_back(token);
}

}  // namespace onefit
