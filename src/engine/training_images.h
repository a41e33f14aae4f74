// Between a trainer's table of images and the rest of its job.
#pragma once

#include "planner/job.h"

namespace onefit {

/// Null if the model is opened for text alone.
const ImageTable* image_table(const Job& job);

/// Once the data has been read: checks its images, and adds them to the training workload.
void plan_for_images(Job& job);

/// Turns the ids of images in the prompts into the requests' own images.
std::vector<Request> with_images(std::vector<Request> requests, const Job& job);

}  // namespace onefit
