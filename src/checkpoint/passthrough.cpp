#include "checkpoint/passthrough.h"

#include <fcntl.h>

#include <algorithm>
#include <set>

#include "base/json.h"

namespace onefit {
namespace {

/// With their projectors, and the drafting head.
constexpr const char* kTowers[] = {
    "audio_tower",     "embed_audio",  "embed_vision", "mtp",       "multi_modal_projector",
    "vision_embedder", "vision_tower", "visual",       "connector", "vision_model"};

constexpr const char* kProcessorFiles[] = {"preprocessor_config.json", "processor_config.json",
                                           "video_preprocessor_config.json", "chat_template.json"};

/// Its codes or their scales. They would mean nothing in a merged model, and no loader needs them.
bool is_of_unused_quantized_module(const ModelSpec& spec, const TensorIndex& weights, const std::string& name) {
  const auto holds_it = [&name](const std::string& module) { return lies_within(name, module); };
  return std::ranges::any_of(spec.unused_modules, holds_it) && quantized_weight_of(weights, name);
}

void add_quantized(Passthrough& passthrough, const ModelSpec& spec, const TensorIndex& weights,
                   const std::set<std::string>& names) {
  if (names.empty()) return;
  const auto index = std::make_shared<const TensorIndex>(weights);
  for (const std::string& name : names) {
    const std::optional<Format> format = stored_format(weights, name, spec.declared_quantization, nullptr);
    const auto shape_of = [&](const auto& own) { return own.stored_shape(weights, name); };
    const Shape shape = format ? std::visit(shape_of, *format) : Shape();
    // No format has fewer than four bits a number, so a damaged shape cannot ask for much memory.
    if (shape.size() == 2 && shape[0] > 0 && shape[1] > 0 &&
        shape[0] <= 2 * stored_parts(weights, name).at(0)->bytes() / shape[1]) {
      passthrough.quantized.push_back({name, *format, shape[0], shape[1], index});
    } else {
      passthrough.unreadable = concat(weights.origin, ": tensor ", name);
    }
  }
}

std::string read_text(const fs::path& path) {
  std::string text(file_size(path), ' ');
  File(path, O_RDONLY).read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace

bool is_passed_through(const ModelSpec& spec, const std::string& tensor_name) {
  const auto holds_it = [&tensor_name](const std::string& module) { return lies_within(tensor_name, module); };
  const bool is_loaded = spec.vision && is_of_vision_tower(tensor_name);
  return (!is_loaded && std::ranges::any_of(kTowers, holds_it)) || std::ranges::any_of(spec.unused_modules, holds_it);
}

void open_passthrough(ModelSpec& spec, const fs::path& folder, const TensorIndex& weights) {
  Passthrough passthrough;
  std::vector<std::string> own_names;
  std::set<std::string> quantized;
  std::vector<StoredTensor> dense;
  for (const auto& [name, stored] : weights.tensors) {
    if (is_of_unused_quantized_module(spec, weights, name)) continue;
    if (!is_passed_through(spec, name)) {
      own_names.push_back(name);
      if (is_of_vision_tower(name)) passthrough.tower_names[todays_tower_name(name)] = name;
    } else if (const std::optional<std::string> weight = quantized_weight_of(weights, name)) {
      quantized.insert(*weight);
    } else if (stored.dtype && stored.is_dense()) {
      dense.push_back(stored);
    } else if (!name.ends_with("position_ids")) {
      passthrough.unreadable = stored.where();
    }
  }
  passthrough.tensors = hold_open(dense);
  add_quantized(passthrough, spec, weights, quantized);
  passthrough.naming = Naming::of(own_names);
  for (const char* name : kProcessorFiles) {
    if (!spec.wrapper_config.empty() && is_regular_file(folder / name))
      passthrough.texts[name] = read_text(folder / name);
  }
  spec.passthrough = std::make_shared<const Passthrough>(std::move(passthrough));
}

void write_side_files(const ModelSpec& spec, const fs::path& folder) {
  if (!spec.generation_config.empty())
    write_json(folder / "generation_config.json", Json::parse(spec.generation_config));
  if (!spec.passthrough) return;
  for (const auto& [name, text] : spec.passthrough->texts)
    File(folder / name, O_WRONLY | O_CREAT).write(0, std::as_bytes(std::span(text)));
}

std::vector<std::string> tower_names(const Passthrough& passthrough) {
  std::vector<std::string> names;
  for (const char* tower : kTowers) {
    // A loaded tower says for itself which of its modules are dense.
    if (!passthrough.tower_names.empty() && is_of_vision_tower(concat(tower, "."))) continue;
    const auto is_of_it = [tower](const FileTensor& each) { return lies_within(each.stored.name, tower); };
    if (std::ranges::any_of(passthrough.tensors, is_of_it)) names.insert(names.end(), {tower, concat("model.", tower)});
  }
  return names;
}

}  // namespace onefit
