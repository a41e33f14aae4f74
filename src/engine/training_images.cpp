#include "engine/training_images.h"

#include <algorithm>

namespace onefit {

const ImageTable* image_table(const Job& job) {
  static const ImageTable empty;
  if (!job.source.vision) return nullptr;
  return job.source.vision->table ? job.source.vision->table.get() : &empty;
}

void plan_for_images(Job& job) {
  const ImageTable* table = image_table(job);
  if (table == nullptr) return;
  TrainingWorkload& training = job.workload.training.value();
  training.most_images = table->most_in_a_row();
  training.typical_images = table->mean_of_rows();
  for (const auto& [id, image] : table->all()) {
    job.vocabulary.images.value().check("The data", *image);
    training.largest_image = std::max(training.largest_image, image->tokens);
  }
}

std::vector<Request> with_images(std::vector<Request> requests, const Job& job) {
  const ImageTable* table = image_table(job);
  if (table == nullptr) return requests;
  for (Request& request : requests) {
    for (const ImageSpan& span : find_images(request.prompt, *table))
      request.images.push_back(table->at(request.prompt[span.first]));
    std::ranges::replace_if(request.prompt, is_image_id, job.vocabulary.images.value().token);
  }
  return requests;
}

}  // namespace onefit
