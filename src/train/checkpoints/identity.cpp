#include "train/checkpoints/identity.h"

#include <fcntl.h>

#include <algorithm>
#include <set>
#include <vector>

#include "base/json.h"
#include "io/tensor_index.h"
#include "model/spec.h"
#include "weights/stored_rows.h"

namespace onefit {
namespace {

constexpr int64_t kSampledValues = 256;

void add_sample(Fingerprint& fingerprint, const StoredTensor& stored) {
  if (!stored.dtype || stored.shape.empty() || stored.shape.size() > 2 || stored.bytes() == 0) return;
  const FileRegion whole = stored.region(false);
  const int64_t cols = std::min(whole.cols, kSampledValues);
  const FileRegion sample =
      whole.part(whole.rows / 2, std::min(whole.rows - whole.rows / 2, kSampledValues / cols), 0, cols);
  std::vector<std::byte> bytes(sample.bytes());
  sample.read(File(stored.file, O_RDONLY), bytes.data());
  for (size_t at = 0; at < bytes.size(); at += sample.size) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[at], sample.size);
    fingerprint.add(stored.dtype == DType::bf16 ? bits << 16 : bits);  // as its copy in fp32 has it
  }
}

/// The fields that say what the model computes, and not how its file was written or its text ends.
Json architecture_of(const RunIdentity& identity) {
  Json fields = parse_object("The base's config", identity.config);
  for (const char* name : {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "bos_token_id",
                           "eos_token_id", "pad_token_id", "quantization_config"}) {
    fields.erase(name);
  }
  return fields;
}

}  // namespace

std::string Fingerprint::text() const { return concat(std::hex, key_); }

std::string fingerprint_base(const ModelSpec& spec, const TensorIndex& weights) {
  Fingerprint fingerprint;
  for (const ModuleSpec& module : spec.table) {
    if (spec.tied && spec.is_head(module)) continue;  // Some formats store it, and others do not.
    for (const Slice& slice : module.slices) {
      const std::string name = stored_names(weights, module.weight_name(slice), module.experts)[0];
      const std::vector<const StoredTensor*> parts = stored_parts(weights, name);
      const StoredTensor* stored = parts.empty() ? weights.find(name) : parts[0];
      if (stored != nullptr) add_sample(fingerprint, *stored);
    }
  }
  return fingerprint.text();
}

std::string fingerprint_tensors(const TensorIndex& index) {
  Fingerprint fingerprint;
  for (const auto& [name, stored] : index.tensors) add_sample(fingerprint, stored);
  return fingerprint.text();
}

std::optional<std::string> compare_runs(const fs::path& checkpoint, const RunIdentity& then, const RunIdentity& now) {
  const auto require_same_base = [&checkpoint](bool same, const auto&... how) {
    require(same, checkpoint.string(), " was trained on another base model: ", how...,
            ". Open the model that its run began with, or leave out resume_from_checkpoint.");
  };
  std::vector<std::string> changes;
  const Json before = architecture_of(then);
  const Json after = architecture_of(now);
  Json either = before;
  either.update(after);
  for (const auto& [name, unused] : either.items()) {
    const Json old_value = before.value(name, Json());
    const Json value = after.value(name, Json());
    if (old_value == value) continue;
    // Versions of transformers write different fields for the same model, so one that a config lacks proves nothing.
    require_same_base(!before.contains(name) || !after.contains(name), "its ", name, " was ", old_value.dump(),
                      ", not ", value.dump());
    changes.push_back(concat("the base's ", name, " (", old_value.dump(), ", now ", value.dump(), ")"));
  }
  require_same_base(then.weights == now.weights, "the weights differ");
  for (const auto& [name, value] : now.settings) {
    const auto old = then.settings.find(name);
    if (old != then.settings.end() && old->second != value)
      changes.push_back(concat(name, " (", old->second, ", now ", value, ")"));
  }
  if (changes.empty()) return {};
  return concat("This run differs from the one that wrote ", checkpoint.string(), " in ", join(changes),
                ", so it will not end as that one would have.");
}

}  // namespace onefit
