#include "train/micro_batch.h"

#include <algorithm>
#include <cmath>

namespace onefit {

namespace {

ImageLoad images_within(const Row& row, int64_t rows, const ImageTable& table) {
  ImageLoad load;
  for (const ImageSpan& span : find_images(std::span(row.input_ids).first(rows), table))
    load = load + ImageLoad{span.image->tokens, 1};
  return load;
}

void count_images(Group& group, const std::vector<TrainingSequence>& sequences, const ImageTable& table) {
  group.common_images = images_within(*sequences[group.first].row, group.common, table);
  for (int64_t member = 0; member < std::ssize(group.rows); ++member)
    group.images.push_back(images_within(*sequences[group.first + member].row, group.rows[member], table));
}

}  // namespace

std::vector<Group> find_groups(const std::vector<TrainingSequence>& sequences, const ImageTable* images) {
  std::vector<Group> groups;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const Row* row = sequences[index].row;
    const std::optional<int64_t>& name = sequences[index].group;
    expect(!name || sequences[index].noise == 0, "no noise in a group");
    if (!name) {
      groups.push_back({index, 0, {length_of(*row)}});
      continue;
    }
    if (index == 0 || name != sequences[index - 1].group) groups.push_back({index, length_of(*row), {}});
    Group& group = groups.back();
    group.common = std::min(group.common, common_rows(*row, *sequences[group.first].row));
    // The last token predicts nothing. Without it, a completion has as many rows as tokens.
    group.rows.push_back(length_of(*row) - 1);
  }
  for (Group& group : groups) {
    if (images != nullptr) count_images(group, sequences, *images);
  }
  return groups;
}

Load Part::load() const {
  const ImageLoad once = shared > 0 ? group->common_images : ImageLoad{};
  Load load{shared, shared > 0 ? 1 : 0, once};
  for (int64_t member = begin; member < end; ++member) {
    const ImageLoad all = group->images.empty() ? once : group->images[member];
    load = load + Load{group->rows[member] - shared, 1, {all.tokens - once.tokens, all.count - once.count}};
  }
  return load;
}

std::vector<std::vector<Part>> split_groups(std::span<const Group> groups, const StepSettings& settings) {
  const Load capacity{settings.tokens, settings.sequences, settings.images.load};
  std::vector<Part> parts;
  for (const Group& group : groups) {
    for (int64_t begin = 0; begin < std::ssize(group.rows); begin = parts.back().end) {
      Part& part = parts.emplace_back(Part{&group, begin, begin + 1});
      while (part.end < std::ssize(group.rows)) {
        const Part longer{&group, begin, part.end + 1, settings.share_prompts ? group.common : 0};
        if (!longer.load().is_within(capacity)) break;
        part = longer;
      }
    }
  }
  std::vector<Load> loads(parts.size());
  std::ranges::transform(parts, loads.begin(), &Part::load);
  std::vector<std::vector<Part>> micro_batches;
  for (const Bin& bin : fill_bins(loads, capacity)) {
    std::vector<Part>& own = micro_batches.emplace_back();
    for (const int64_t index : bin) own.push_back(parts[index]);
  }
  return micro_batches;
}

MicroBatch::MicroBatch(const std::vector<TrainingSequence>& sequences, std::span<const Part> parts, bool gather_targets,
                       uint64_t key) {
  // The positions from `begin` to `end` of a sequence, whose earlier ones are the `parent` segment.
  const auto add_segment = [&](const Group& group, int64_t index, int64_t begin, int64_t end, int32_t parent) {
    const Row& row = *sequences[index].row;
    const uint64_t common_key = derive_key(key, group.first);
    const uint64_t own_key = derive_key(key, index);
    if (const double alpha = sequences[index].noise; alpha > 0) {
      noises.push_back({size32(tokens), end - begin, derive_key(own_key, Stream::noise),
                        static_cast<float>(alpha / std::sqrt(length_of(row)))});
    }
    auto experts = row.routed_experts.begin();  // a shared prompt has no target
    const std::span<const float> bonuses = sequences[index].entropy_weights;
    size_t target = 0;  // A parent segment has none.
    for (auto position = static_cast<int32_t>(begin); position < end; ++position) {
      const int32_t label = position + 1 < length_of(row) ? label_at(row, position + 1) : kNoLabel;
      const bool counts = label != kNoLabel;
      dropout_keys.push_back(random_bits(position < group.common ? common_key : own_key, position));
      if (counts && experts != row.routed_experts.end()) replayed.emplace_back(size32(tokens), *experts++);
      if (counts || !gather_targets) {
        wanted.push_back(size32(tokens));
        targets.push_back(counts ? label : 0);
        wanted_dropout_keys.push_back(dropout_keys.back());
        weights.push_back(counts ? static_cast<float>(sequences[index].weight) : 0);
        if (!bonuses.empty()) entropy_weights.push_back(counts ? bonuses[target++] : 0);
        owners.push_back(counts ? index : kNoSequence);
      }
      tokens.push_back(row.input_ids[position]);
      positions.push_back(position);
    }
    return segments.add(end - begin, parent);
  };
  for (const Part& part : parts) {
    const Group& group = *part.group;
    int32_t parent = Segments::kNoParent;
    if (part.shared > 0) parent = add_segment(group, group.first, 0, part.shared, parent);
    for (int64_t member = part.begin; member < part.end; ++member) {
      add_segment(group, group.first + member, part.shared, group.rows[member], parent);
    }
  }
}

}  // namespace onefit
