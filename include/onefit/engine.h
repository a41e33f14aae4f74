#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "onefit/error.h"
#include "onefit/generation.h"
#include "onefit/options.h"
#include "onefit/plan.h"

namespace onefit {

class Runtime;

/// Hears how many bytes of the weights have been read, and of how many.
using LoadListener = std::function<void(int64_t, int64_t)>;

/// May add files, such as a tokenizer's, to the folder in which a save is being built.
using SaveHook = std::function<void(const std::filesystem::path&)>;

struct ParameterCount {
  int64_t total = 0;    ///< With the adapter's.
  int64_t trained = 0;  ///< The adapter's if there is one, else all.
};

/// Reads the configs and the tensor headers, and takes no memory.
ParameterCount count_parameters(const ModelOptions& model);

/// What the user should hear once about an adapter that requests bring, such as names that match no module.
const std::vector<std::string>& notes_of(const Adapter& adapter);

/// One copy of a model's weights on one device or several, under a memory plan. Calls from several threads take turns.
class Engine {
 public:
  /// Plans generation, or throws DoesNotFit. Reads no weight and takes no device memory.
  Engine(const ModelOptions& model, const EngineOptions& options);

  const Plan& plan() const;

  /// How long the call would take. It needs no device.
  double estimate_seconds(const CallShape& call) const;

  /// What the user should hear once, such as rows that were dropped.
  const std::vector<std::string>& notes() const;

  /// The modules that the adapter changes. Empty if there is no adapter.
  std::vector<std::string> adapted_modules() const;

  /// Takes the planned memory and reads the weights. The first call that needs them does this itself.
  void load(const LoadListener& listener = {});

  MemoryReport memory() const;

  /// The bytes that each token id adds to a text, for matching stop strings.
  void set_token_bytes(std::vector<std::string> table);

  /// Checks a PEFT folder for use in this engine's requests, which needs `enable_lora`. Its weights are read whenever
  /// it takes a slot, so the files must stay as they are. `tensors`, if given, stand for its safetensors.
  std::shared_ptr<const Adapter> open_adapter(const std::filesystem::path& folder,
                                              const std::vector<TensorEntry>& tensors = {}) const;

  /// One result a request, in order. A bad request is refused before any of them starts.
  std::vector<Result> generate(const std::vector<Request>& requests, const TokenListener& listener = {});

  /// For each sequence, the value that the trainer's `reward_models[model]` gives it.
  std::vector<double> score(int model, const std::vector<Tokens>& sequences);

  /// Writes the adapter as PEFT does or, with no adapter, the whole model. It replaces an earlier save as a whole, and
  /// leaves the folder's other files alone.
  void save(const std::filesystem::path& folder, const SaveHook& hook = {});

  /// Writes a whole model with the adapter folded in. The live weights do not change.
  void save_merged(const std::filesystem::path& folder, const SaveHook& hook = {});

  /// Gives all memory back. After it only `plan`, `notes` and `memory` answer. It does nothing if this came from a
  /// trainer whose weights a later one has taken over: they are that one's to close.
  void close();

 private:
  friend class Service;
  friend class Trainer;
  explicit Engine(std::shared_ptr<Runtime> runtime);

  std::shared_ptr<Runtime> runtime_;
  int hand_overs_ = 0;  // the runtime's, when this was made
};

}  // namespace onefit
