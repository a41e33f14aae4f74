#include "generate/logit_editor.h"

#include <algorithm>
#include <limits>

namespace onefit {

LogitEditor::LogitEditor(const SamplingParams& params, const Tokens& prompt) : params_(params) {
  constexpr double kLargestBias = 100;  // vLLM's
  for (const auto& [token, bias] : params.logit_bias)
    edits_[entry_of(token).index].bias = static_cast<float>(std::clamp(bias, -kLargestBias, kLargestBias));
  if (params.repetition_penalty == 1) return;
  for (const int32_t token : prompt)
    edits_[entry_of(token).index].repetition = static_cast<float>(params.repetition_penalty);
}

LogitEditor::Entry& LogitEditor::entry_of(int32_t token) {
  const auto [place, is_new] = entries_.try_emplace(token, Entry{.index = edits_.size()});
  if (is_new) edits_.push_back({.row = 0, .token = token});
  return place->second;
}

void LogitEditor::append(int32_t row, const Tokens& completion, const Tokens& held_back,
                         std::vector<LogitEdit>& edits) {
  for (; is_penalised(params_) && counted_ < completion.size(); ++counted_) {
    Entry& entry = entry_of(completion[counted_]);
    ++entry.count;
    LogitEdit& edit = edits_[entry.index];
    edit.repetition = static_cast<float>(params_.repetition_penalty);
    edit.penalty = static_cast<float>(params_.presence_penalty + entry.count * params_.frequency_penalty);
  }
  const size_t first = edits.size();
  edits.insert(edits.end(), edits_.begin(), edits_.end());
  for (const int32_t token : held_back) {
    const auto found = entries_.find(token);
    LogitEdit& edit =
        found != entries_.end() ? edits[first + found->second.index] : edits.emplace_back(LogitEdit{row, token});
    edit.bias = -std::numeric_limits<float>::infinity();
  }
  for (size_t at = first; at < edits.size(); ++at) edits[at].row = row;
}

}  // namespace onefit
