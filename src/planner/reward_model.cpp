#include "planner/reward_model.h"

#include <algorithm>
#include <cmath>

#include "model/heads/scalar.h"
#include "train/data/rows.h"

namespace onefit {
namespace {

constexpr int64_t kSequencesAtOnce = 64;

/// Its own tokenizer and chat template may make more tokens of the same text.
int64_t room_for(int64_t policy_length) { return 3 * policy_length + 128; }

}  // namespace

RewardModel::RewardModel(Device& device, FrozenSource classifier, int64_t policy_length)
    : FrozenModel(device, std::move(classifier), Purpose::reward_models),
      device_(device),
      length_(std::min(model().spec().max_positions, room_for(std::max(policy_length, source().max_input_length)))) {}

void RewardModel::check_length() const {
  const int64_t longest = source().max_input_length;
  require(longest <= length_, "The reward model ", source().folder.string(), " takes ", length_,
          " tokens, but a prompt with a completion of full length has ", longest,
          ". Lower max_completion_length (max_new_tokens in Online DPO), leave out the longest prompts, or use another "
          "reward model.");
}

std::vector<double> RewardModel::score(const std::vector<Tokens>& sequences) const {
  const ModelSpec& spec = model().spec();
  std::vector<std::span<const int32_t>> kept;
  std::vector<int64_t> lengths;
  for (std::span<const int32_t> tokens : sequences) {
    require(!tokens.empty(), "The reward model ", source().folder.string(), " was given an empty sequence.");
    const auto [low, high] = std::ranges::minmax(tokens);
    require(low >= 0 && high < spec.vocabulary, "The reward model ", source().folder.string(), " has ", spec.vocabulary,
            " tokens, and was given the id ", low < 0 ? low : high, ". Use its own tokenizer.");
    while (tokens.size() > 1 && tokens.back() == spec.lookup.padding_token) tokens = tokens.first(tokens.size() - 1);
    require(std::ssize(tokens) <= length_, "The reward model ", source().folder.string(), " was given ", tokens.size(),
            " tokens, but ",
            length_ < spec.max_positions
                ? concat("the plan has room for ", length_, ". Raise max_model_len.")
                : concat("it takes ", length_, ". Use shorter prompts or completions, or another reward model."));
    kept.push_back(tokens);
    lengths.push_back(std::ssize(tokens));
  }
  std::vector<double> values(sequences.size());
  for (const Bin& bin : fill_bins(lengths, length_, kSequencesAtOnce)) score_batch(kept, bin, values);
  return values;
}

void RewardModel::run_dummy() const {
  const int32_t token = model().spec().lookup.padding_token == 0 ? 1 : 0;
  for (int64_t tokens = length_; tokens > 0; tokens /= 2) score({Tokens(tokens, token)});
  for (int64_t count = kSequencesAtOnce; count > 1; count /= 2) score(std::vector(count, Tokens{token}));
}

void RewardModel::score_batch(const std::vector<std::span<const int32_t>>& sequences,
                              const std::vector<int64_t>& chosen, std::vector<double>& values) const {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> lasts;
  Segments segments;
  for (const int64_t index : chosen) {
    for (int32_t position = 0; const int32_t token : sequences[index]) {
      positions.push_back(position++);
      tokens.push_back(token);
    }
    segments.add(std::ssize(sequences[index]));
    lasts.push_back(size32(tokens) - 1);
  }

  const Arena::Scope scope(device_.arena());
  StagingBuffer staging(device_);
  Batch batch{length_, staging.add(tokens, length_), staging.add(positions, length_),
              staging.add(lasts, kSequencesAtOnce)};
  batch.sequences = segments.stage(staging, {kSequencesAtOnce, length_, length_}, false);
  staging.send();
  const std::vector<float> own = compute_values(ForwardPass(model(), batch, false), kSequencesAtOnce);
  // A reward of NaN would pass for none.
  require(std::ranges::all_of(own, [](float value) { return std::isfinite(value); }), "The reward model ",
          source().folder.string(), " gave a value that is not finite. ", kOverflowAdvice);
  for (size_t i = 0; i < chosen.size(); ++i) values[chosen[i]] = own[i];
}

}  // namespace onefit
