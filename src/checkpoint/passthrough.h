// What a model's files hold beside the text model: towers, a drafting head, the processor's settings. None of it is
// loaded, and a save of the whole model passes it on as it is, or dequantised.
#pragma once

#include <map>

#include "checkpoint/naming.h"
#include "checkpoint/stream.h"

namespace onefit {

struct Passthrough {
  std::vector<FileTensor> tensors;
  std::vector<FileMatrix> quantized;
  std::string unreadable;                          ///< A tensor that cannot be passed on, if there is one.
  std::map<std::string, std::string> texts;        ///< By the file's name.
  Naming naming;                                   ///< Of the text model in the files.
  std::map<std::string, std::string> tower_names;  ///< What they call the tensors of a vision tower that is loaded.
};

bool is_passed_through(const ModelSpec& spec, const std::string& tensor_name);

/// Sets `spec.passthrough`.
void open_passthrough(ModelSpec& spec, const fs::path& folder, const TensorIndex& weights);

/// generation_config.json and the processor's settings.
void write_side_files(const ModelSpec& spec, const fs::path& folder);

/// The towers that it holds, as transformers and vLLM name them.
std::vector<std::string> tower_names(const Passthrough& passthrough);

}  // namespace onefit
