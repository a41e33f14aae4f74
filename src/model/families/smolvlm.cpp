// SmolVLM, whose first checkpoints are of the class Idefics3. The text model is Llama.
#include "model/families/builder.h"

namespace onefit {

extern const Family kLlama;

extern const Wrapper kIdefics3{
    .model_type = "idefics3", .class_prefix = "Idefics3", .text_families = {&kLlama}, .prefix = kTextModelPrefix};

extern const Wrapper kSmolVlm{
    .model_type = "smolvlm", .class_prefix = "SmolVLM", .text_families = {&kLlama}, .prefix = kTextModelPrefix};

}  // namespace onefit
