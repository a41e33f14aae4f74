#include "model/views.h"

#include <utility>

#include "ops/ops.h"

namespace onefit {
namespace {

/// Gives the module this dense matrix, a bias of its own from `like`, and no gradient or LoRA.
void set_frozen(Module& module, const Tensor& matrix, const std::function<Tensor(const Tensor&)>& like) {
  module.weight = Weight(matrix);
  module.bias.value = like(module.bias.value);
  module.weight_grad = module.bias.grad = {};
  module.lora.reset();
}

}  // namespace

Model without_lora(Model model) {
  for (Module& module : model.modules()) module.lora.reset();
  return model;
}

Model frozen_copy(Model model) {
  const auto like = [&model](const Tensor& t) {
    return t ? model.device().arena().take(Purpose::reference, t.dtype, t.rows, t.cols) : t;
  };
  for (Module& module : model.modules()) {
    if (std::exchange(module.trained_rows, std::nullopt)) {
      const bool is_tied = model.config().is_tied_head(*module.spec);
      module.weight = is_tied ? model.embedding().weight : Weight(like(module.weight.matrix()));
    }
    if (model.config().changes_only_bias(*module.spec)) module.bias = {like(module.bias.value)};
    if (module.lora) {
      const Lora trained = *module.lora;
      Lora& own = module.lora.emplace();
      own.a = like(trained.a);
      own.b = like(trained.b);
      own.gains = like(trained.gains);
    } else if (model.config().changes(*module.spec)) {
      const bool is_tied = model.config().is_tied_head(*module.spec);
      set_frozen(module, is_tied ? model.embedding().weight.matrix() : like(module.weight.matrix()), like);
    }
  }
  return model;
}

void copy_trained(const Model& frozen, const Model& original) {
  const auto copy = [&frozen](const Tensor& to, const Tensor& from) {
    if (to.data != from.data) frozen.device().run(Copy{to, from});
  };
  for (ModuleId id = 0; id < frozen.modules().size(); ++id) {
    const Module& to = frozen[id];
    const Module& from = original[id];
    copy(to.weight.matrix(), from.weight.matrix());
    copy(to.bias.value, from.bias.value);
    if (!to.lora || !from.lora) continue;
    copy(to.lora->a, from.lora->a);
    copy(to.lora->b, from.lora->b);
    copy(to.gains(), from.gains());
  }
}

Model with_own_modules(Model model, const std::set<std::string>& names, Arena& place) {
  const ModelConfig& config = model.config();
  for (Module& module : model.modules()) {
    const DType dtype = module.spec->is_matrix() ? config.compute_dtype : config.dtype_of(*module.spec);
    const auto like = [&](const Tensor& t) {
      return t.count() > 0 ? place.take(Purpose::adapter, dtype, t.rows, t.cols) : t;
    };
    if (names.contains(module.spec->name())) set_frozen(module, like(module.weight.matrix()), like);
  }
  return model;
}

}  // namespace onefit
