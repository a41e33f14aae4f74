// A model as data: its layers, and the one table of its parameters.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/headroom.h"
#include "model/sublayer.h"
#include "nn/embedding.h"
#include "nn/rope.h"
#include "onefit/options.h"

namespace onefit {

/// GEMMs with an odd vocabulary run several times slower, so the head is padded to a multiple of this.
constexpr int64_t kVocabularyStep = 64;

struct Passthrough;
struct VisionTower;

/// What the head gives: logits for the next token, or one value for the sequence.
enum class Task : uint8_t { language, reward };

struct ModelSpec {
  std::string config;             ///< The text model's, as JSON text, for saving.
  std::string wrapper_config;     ///< Likewise, of the multimodal model around it; empty if there is none to save.
  std::string generation_config;  ///< Likewise; empty if there is none.
  ModuleTable table;              ///< The token embedding comes first, and the head last.
  std::vector<Layer> layers;
  std::optional<ModuleId> project_in, positions, final_norm, project_out;
  std::optional<PerLayerEmbedding> per_layer;
  MixtureSpec mixture;
  int shards = 1;
  Task task = Task::language;
  bool has_new_head = false;  ///< The files are a language model's, so a reward model's head starts at random.
  int64_t vocabulary = 0;
  int64_t stored_vocabulary = 0;  ///< Of the files, if the model is resized.
  int64_t hidden_size = 0;
  int64_t max_positions = 0;
  int64_t position_offset = 0;  ///< The row of the position table that position 0 reads.
  std::vector<RopeTable> rope_tables;
  EmbeddingSpec lookup;
  float logit_cap = 0;     ///< See `SoftCap`. Zero is none.
  bool tied = false;       ///< The head is the embedding.
  Headroom fp16_headroom;  ///< For a family whose activations are known to pass 65,504.
  DType declared_dtype = DType::f32;
  std::optional<DeclaredQuantization> declared_quantization;
  std::vector<std::string> default_targets{"q_proj", "v_proj"};  ///< Of LoRA.
  std::vector<int32_t> end_tokens;
  std::vector<std::string> notes;
  std::optional<TensorEntry> stored_embedding;
  std::optional<TensorEntry> stored_head;  ///< Where the files keep the head's matrix, unless it is quantised.
  /// Dotted parts of the names of modules that files may hold, though the model has no use for them.
  std::vector<std::string> unused_modules;
  std::shared_ptr<const Passthrough> passthrough;  ///< Null if no files were read.
  std::shared_ptr<const VisionTower> vision;       ///< Null if the model is opened for text alone.

  const ModuleSpec& embedding() const { return table.front(); }
  const ModuleSpec& head() const { return table.back(); }
  bool is_head(const ModuleSpec& module) const { return &module == &head(); }

  /// Whether it has a row for each token, which is looked up.
  bool is_token_table(const ModuleSpec& module) const {
    return &module == &embedding() || (per_layer && &module == &table[per_layer->table]);
  }

  /// A head that is the embedding, or gives one value, stays dense. So does a router that is no linear module.
  bool can_quantize(const ModuleSpec& module) const {
    if (module.is_bare) return module.kind == ModuleKind::experts;
    return module.kind == ModuleKind::linear && !(is_head(module) && (tied || module.rows() == 1));
  }

  /// One for each sublayer.
  std::vector<StateSpec> states() const;

  /// The layers from this one on keep no state, so generation needs them only for the rows that it wants logits of.
  int first_stateless_layer() const;
};

/// Reads config.json and generation_config.json. Refuses by name what would change the arithmetic and is not built.
/// Only LongRoPE reads `max_model_len`.
ModelSpec read_model_spec(const ModelOptions& source, Task task = Task::language, int64_t max_model_len = 0);

/// Makes the spec that of one of so many shards, which all have the same shapes. The embedding and the head are split
/// by tokens, and each sublayer in its own way.
void shard_model(ModelSpec& spec, int shards);

/// Makes one more token end a completion, here and in a saved model.
void add_end_token(ModelSpec& spec, int32_t token);

}  // namespace onefit
