#include "engine/runtime.h"

#include <algorithm>

#include "checkpoint/folders.h"
#include "ops/experts_workspace.h"
#include "ops/kernel_selection.h"
#include "planner/admission.h"
#include "planner/estimate.h"
#include "planner/refusal.h"
#include "planner/speculation.h"

namespace onefit {
namespace {

/// Both devices share the host's buffer.
Plan joined(Plan plan, Plan other) {
  plan.fits = plan.fits && other.fits;
  plan.settings.merge(other.settings);
  plan.devices.merge(other.devices);
  return plan;
}

bool has_slow_experts(const Model& model) {
  const auto is_slow = [&model](const Module& gate_up, const Module& down) {
    const int64_t experts = gate_up.spec->own_experts();
    if (experts == 0 || down.spec->experts == 0) return false;
    const int64_t hidden = gate_up.spec->cols;
    const Experts op{.out = {},
                     .in = {nullptr, model.config().compute_dtype, 1, hidden, hidden},
                     .choices = {},
                     .weights = {},
                     .gate_up = {gate_up.weight.as_experts(experts)},
                     .down = {down.weight.as_experts(experts)}};
    return select_kernel(op, model.device().target()) == ExpertKernel::generic;
  };
  return std::ranges::adjacent_find(model.modules(), is_slow) != model.modules().end();
}

/// A fallback that is far slower is never silent.
void note_slow_kernels(Job& job) {
  const Target& target = job.placement.target();
  const DType dtype = job.model_config.compute_dtype;
  for (const StateSpec& state : job.model_config.spec.states()) {
    const auto* paged = std::get_if<PagedKv>(&state);
    if (!target.is_gpu() || paged == nullptr || has_flash_attention(dtype, paged->heads)) continue;
    job.notes.push_back(concat("Attention with heads of ", paged->heads.dim, " in ", name_of(dtype),
                               " has no kernel on tensor cores, and is much slower."));
    break;
  }
  const auto is_slow_delta_net = [dtype](const auto& kind) {
    if constexpr (requires { has_fast_delta_net(dtype, kind.heads); }) return !has_fast_delta_net(dtype, kind.heads);
    return false;
  };
  const auto has_one = [&](const Layer& layer) { return std::visit(is_slow_delta_net, layer.front().kind); };
  if (target.is_gpu() && std::ranges::any_of(job.model_config.spec.layers, has_one)) {
    job.notes.push_back(concat("Gated DeltaNet with these heads in ", name_of(dtype),
                               " has no kernel on tensor cores, and is much slower."));
  }
  if (target.is_gpu() && job.model_config.spec.mixture.layers > 0 && has_slow_experts(DryRun(job).model())) {
    job.notes.push_back(concat("Experts of this width and format in ", name_of(dtype),
                               " have no kernel on tensor cores, and are much slower."));
  }
}

}  // namespace

Runtime::Runtime(Job job) : job_(std::move(job)), replicas_(job_, layout_) {
  Planned planned = make_plan(job_);
  layout_ = std::move(planned.layout);
  sampler_ = std::move(planned.sampler);
}

std::shared_ptr<Runtime> Runtime::make(Job job) {
  return {new Runtime(std::move(job)), [](const Runtime* runtime) {
            if (!runtime->lock_.is_inherited()) delete runtime;
          }};
}

Runtime::Planned Runtime::make_plan(Job& job) const {
  open_frozen_models(job);
  std::optional<Job> sampling =
      sampler_ ? split_off_generation(job, &sampler_->job_.placement, sampler_->replicas_.committed())
               : split_off_generation(job, nullptr, 0);
  share_workload(job);
  open_drafter(job);
  {
    const DryRun dry_run(job);
    if (!replicas_.has_weights()) check_files(dry_run.model(), job.source);
    if (dry_run.teacher() != nullptr) dry_run.teacher()->check();
    for (const RewardModel& model : dry_run.reward_models()) {
      model.check();
      model.check_length();
    }
    if (job.draft) check_files(*dry_run.draft_model(), job.draft->source);
  }

  Planned planned{lay_out_or_refuse(job), nullptr};
  Plan& plan = planned.layout.plan;
  const GenerationWorkload& workload = job.workload.generation;
  if (const auto& generation = planned.layout.generation;
      generation && !workload.incidental && generation->length < workload.most_length) {
    job.notes.push_back(concat("max_model_len is ", generation->length, ", since the model's own ",
                               workload.most_length, " would not fit in ", format_bytes(job.placement.budget()), "."));
  }
  for (std::optional<GenerationSettings>* settings : {&planned.layout.generation, &planned.layout.long_generation}) {
    if (*settings) price_drafts(job, **settings);
  }
  note_slow_kernels(job);
  if (const int64_t layers = job.model_config.expert_offload.layers; layers > 0) {
    job.notes.push_back(concat("The experts of ", layers, " layers lie in host memory, which is much slower.",
                               job.model_config.quantized.empty() ? " Quantised, more of them would fit." : ""));
  }
  try {
    if (sampling) planned.sampler = std::make_unique<Runtime>(std::move(*sampling));
  } catch (const DoesNotFit& refusal) {
    throw DoesNotFit(concat("generation_device: ", refusal.what()), joined(plan, refusal.plan()));
  }
  if (planned.sampler) plan = joined(plan, planned.sampler->plan());
  plan.estimates = estimate(job, planned);
  return planned;
}

Estimates Runtime::estimate(const Job& job, const Planned& planned) {
  const auto& [layout, sampler] = planned;
  if (!layout.training) return layout.generation ? estimate_generation(job, *layout.generation) : Estimates{};
  if (job.workload.generation.incidental) return estimate_training(job, *layout.training, 0);
  const GenerationSettings& settings = (sampler ? sampler->layout_ : layout).generation.value();
  return estimate_training(job, *layout.training, rollout_seconds(job, sampler ? sampler->job_ : job, settings));
}

double Runtime::estimate_seconds(const CallShape& call) const {
  require(sampler_ || layout_.generation, "This model does not generate, so a call has no time to estimate.");
  return sampler_ ? sampler_->estimate_seconds(call) : generation_seconds(job_, layout_.longest_generation(), call);
}

void Runtime::load(const LoadListener& listener) {
  const Turn turn = lock_.take_open();
  for (Patience patience(job_.options); !replicas_.is_ready();) {
    try {
      load_everywhere(listener);
    } catch (const DoesNotFit& refusal) {
      const std::string reason = refusal.what();
      if (!patience.wait(reason.substr(0, reason.rfind('\n')))) throw;
    }
  }
}

/// On both devices or on neither.
void Runtime::load_everywhere(const LoadListener& listener) {
  if (!replicas_.has_weights()) require_room(job_, plan(), layout_.first_commit);
  if (sampler_ && !sampler_->replicas_.is_ready()) sampler_->replicas_.load(listener);
  try {
    replicas_.load(listener);
  } catch (...) {
    if (sampler_) sampler_->unload();
    throw;
  }
}

void Runtime::with_replicas(const std::function<void(Replicas&)>& body) {
  const Turn turn = lock_.take();
  load();
  end_generation();
  replicas_.poison();
  sampler_is_stale_ = true;
  body(replicas_.all());
}

void Runtime::with_first_replica(const std::function<void(ReplicaState&)>& body) {
  with_replicas([&body](Replicas& replicas) { body(replicas.front()); });
}

Job Runtime::open_next(const ModelOptions& model, const EngineOptions& options) {
  const Turn turn = lock_.take_open();
  return open_next_job(job_, replicas_.committed(), model, options);
}

void Runtime::hand_over(Job job) {
  const Turn turn = lock_.take_open();
  auto [layout, sampler] = make_plan(job);
  if (replicas_.has_weights()) {
    replicas_.commit_for(job, layout);
    end_generation();
    replicas_.release_phases();
  }
  // The model points into these, of which the job has copies. Moving leaves their elements where they are.
  job.model_config.spec = std::move(job_.model_config.spec);
  job.model_config.adapter = std::move(job_.model_config.adapter);
  job.model_config.quantized = std::move(job_.model_config.quantized);
  job_ = std::move(job);
  add_end_tokens(job_.model_config.spec, job_.source);
  layout_ = std::move(layout);
  sampler_ = std::move(sampler);
  sampler_is_stale_ = true;
  ++hand_overs_;
  if (replicas_.has_weights()) load();
}

StepSettings Runtime::scoring_settings(int64_t length) {
  const Turn turn = lock_.take_open();
  StepSettings settings = training_settings();
  const int64_t planned = settings.length;
  if (length <= planned) return settings;
  // Scoring keeps no activations, so rows far longer than those of training often fit.
  settings.length = length;
  settings.tokens = std::max(settings.tokens, length);
  require(DryRun(job_).micro_batch(settings, 2, false).bytes <= layout_.arena, "A row of ", length,
          " tokens does not fit in this plan, which was made for rows of ", planned,
          ". Give the rows to the trainer as eval_dataset, or set max_model_len=", length, ".");
  return settings;
}

std::vector<double> Runtime::score(int reward_model, const std::vector<Tokens>& sequences) {
  std::vector<double> values;
  with_first_replica([&](ReplicaState& state) {
    const std::deque<RewardModel>& models = state.auxiliary.value().reward_models();
    require(reward_model >= 0 && reward_model < std::ssize(models), "There is no reward model ", reward_model,
            "; the engine has ", models.size(), ".");
    values = models[reward_model].score(sequences);
  });
  return values;
}

void Runtime::set_token_bytes(std::vector<std::string> table) {
  const Turn turn = lock_.take();
  if (sampler_) sampler_->set_token_bytes(table);
  job_.vocabulary.bytes = std::move(table);
}

void Runtime::note(std::string text) {
  const Turn turn = lock_.wait_in_line();
  if (std::ranges::find(job_.notes, text) == job_.notes.end()) job_.notes.push_back(std::move(text));
}

MemoryReport Runtime::memory() {
  const Turn turn = lock_.wait_in_line();
  if (job_.placement.is_imagined()) return {};
  replicas_.update_accounts();
  MemoryReport report = sampler_ ? sampler_->memory() : MemoryReport();
  replicas_.add_usage(report);
  return report;
}

void Runtime::close() {
  if (lock_.is_inherited()) return;
  const Turn turn = lock_.take();
  lock_.close();
  unload();
  job_.placement.stop_workers();
  if (sampler_) sampler_->close();
}

void Runtime::unload() {
  end_generation();
  replicas_.unload();
}

}  // namespace onefit
