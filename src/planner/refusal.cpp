#include "planner/refusal.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/cuda.h"
#include "planner/admission.h"

namespace onefit {
namespace {

std::string describe_others(const DeviceInfo& device) {
  std::string text;
  for (const Process& process : device.others) {
    text += concat("\n  pid ", process.pid, " (", process.name, ") holds ", format_bytes(process.bytes), ".");
  }
  return text;
}

/// The changes of settings with which a job would fit. Each is planned, and spelt as in Python.
class Remedies {
 public:
  explicit Remedies(const Job& job) : job_(job) {}

  /// Keeps the change if the job fits after it.
  bool consider(const std::string& change, const std::function<void(Job&)>& apply) {
    Job changed = job_;
    try {
      apply(changed);
      choose_dtypes(changed);
    } catch (const Error&) {
      return false;  // The change does not go with the other settings.
    }
    if (offer(change, changed)) return true;
    insufficient_.emplace_back(change, std::move(changed));
    return false;
  }

  // These two come alone if that is enough, else beside each change that was not.

  void consider_fp8_cache() {
    if (job_.model_config.fp8_cache || !job_.generates) return;
    const std::string change = R"(kv_cache_dtype="fp8")";
    const auto apply = [](Job& changed) { changed.model_config.fp8_cache = true; };
    const auto others = insufficient_;
    if (consider(change, apply)) return;
    for (auto [other, job] : others) {
      apply(job);
      offer(concat(other, " with ", change), job);
    }
  }

  void consider_shorter_sequences() {
    if (offer_shorter("", job_)) return;
    for (const auto& [change, job] : insufficient_) offer_shorter(change + " with ", job);
  }

  std::string text() const {
    return found_.empty() ? "No change of settings was found to fit. Use a smaller model, a device with more memory, "
                            "or more devices with tensor_parallel_size."
                          : concat("These would fit:\n  ", join(found_, "\n  "));
  }

 private:
  bool offer(const std::string& change, Job job) {
    const int64_t needed = minimum_budget(job);
    // What it offloads must fit on the host too.
    if (needed > job.placement.budget() || !lay_out(job).plan.fits) return false;
    found_.push_back(concat(change, " (needs ", format_bytes(needed), ")"));
    return true;
  }

  bool offer_shorter(const std::string& prefix, const Job& job) {
    const Workload& workload = job.workload;
    const auto shortened = [&](int64_t length) {
      return with_length(job, length, workload.training ? std::min(workload.training->length, length) : length);
    };
    const auto fits = [&](int64_t length) { return minimum_budget(shortened(length)) <= job.placement.budget(); };
    const int64_t floor = std::max<int64_t>(workload.length_floor, kPageTokens);
    if (floor >= workload.generation.least_length || !fits(floor)) return false;
    // A round number, within an eighth of the longest, leaves room for the free memory to move.
    const int64_t longest = last_that_holds(floor, workload.generation.least_length - 1, fits);
    const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(longest)) / 8);
    const int64_t length = std::max(floor, longest / step * step);
    return offer(concat(prefix, workload.length_option, "=", length), shortened(length));
  }

  const Job& job_;
  std::vector<std::string> found_;
  std::vector<std::pair<std::string, Job>> insufficient_;
};

/// Whether it is the part of a trainer that runs on `generation_device`.
bool is_sampler(const Job& job) { return !job.workload.training && !job.grows; }

void consider_budget(Remedies& remedies, const Job& job, int64_t minimum) {
  const int64_t mebibytes = ceil_div(minimum, kMiB);
  if (mebibytes * kMiB > job.placement.look().free) return;
  const char* drop_share = job.options.gpu_memory_utilization ? " with no gpu_memory_utilization" : "";
  remedies.consider(concat("memory_budget=\"", mebibytes, "MiB\"", drop_share), [mebibytes](Job& changed) {
    changed.options.memory_budget = mebibytes * kMiB;
    changed.options.gpu_memory_utilization.reset();
    changed.placement = Placement(changed.options, changed.placement.inherited(), &changed.placement);
  });
}

void consider_other_cards(Remedies& remedies, const Job& job) {
  if (!job.placement.target().is_gpu() || job.placement.is_imagined() || job.placement.names().size() > 1) return;
  for (int index = 0; index < cuda::device_count(); ++index) {
    EngineOptions options = job.options;
    options.device = concat("cuda:", index);
    const Placement other(options);
    const bool has_dtype = job.source.dtype != "bfloat16" || other.target().has_bf16();
    if (options.device == job.placement.name() || !has_dtype) continue;
    remedies.consider(concat(is_sampler(job) ? "generation_device" : "device", "=\"", options.device, "\""),
                      [&other](Job& changed) { changed.placement = other; });
  }
}

/// On the same devices. The fewest that fit may have to offload, so more are offered too.
void consider_shards(Remedies& remedies, const Job& job) {
  if (job.placement.shards() > 1 || job.model_config.compact_moments || !job.generates || is_sampler(job)) return;
  const int devices = job.placement.replicas();
  for (int shards = 2; shards <= devices; ++shards) {
    if (devices % shards != 0) continue;
    remedies.consider(concat("tensor_parallel_size=", shards), [shards](Job& changed) {
      changed.placement = changed.placement.with_shards(shards);
      changed.model_config.replicas = changed.placement.replicas();
      shard_model(changed.model_config.spec, shards);
    });
  }
}

void consider_other_weights(Remedies& remedies, const Job& job) {
  const Target& target = job.placement.target();
  if (job.model_config.weight_dtype == DType::f32) {
    const char* half = name_of(target.is_gpu() && !target.has_bf16() ? DType::f16 : DType::bf16);
    remedies.consider(concat("dtype=\"", half, "\""), [half](Job& changed) { changed.source.dtype = half; });
  }
  if (job.model_config.trainable && !job.model_config.compact_moments && job.placement.shards() == 1) {
    remedies.consider("optim=\"adamw_8bit\"", [](Job& changed) { changed.model_config.compact_moments = true; });
  }
  const bool trains_all = job.model_config.trainable && !job.model_config.adapter;
  const std::string lora = "peft_config=LoraConfig(target_modules=\"all-linear\")";
  const auto add_lora = [trains_all](Job& changed) {
    if (trains_all)
      changed.model_config.adapter = select_modules(changed.model_config.spec, {.target_pattern = "all-linear"});
  };
  if ((trains_all && remedies.consider(lora, add_lora)) || !job.model_config.quantized.empty()) return;
  const auto consider_quantization = [&](const std::string& option, const QuantizationOptions& quantization) {
    remedies.consider(concat(trains_all ? lora + " with " : "", option), [&](Job& changed) {
      add_lora(changed);
      changed.source.quantization = quantization;
    });
  };
  consider_quantization(R"(quantization="fp8")", {.quant_type = "fp8"});
  consider_quantization(concat("quantization_config=", kLeastQuantizationText), least_quantization());
}

/// Counts `host_reserve` in the plan, or throws DoesNotFit if its device has not that much free.
void set_reserve_aside(const EngineOptions& options, Plan& plan) {
  const int64_t bytes = options.host_reserve;
  require(bytes >= 0, "host_reserve cannot be negative.");
  if (bytes == 0) return;
  const bool on_host = !options.reserve_device.starts_with("cuda");
  const Placement place({.device = options.reserve_device.empty() ? "cpu" : options.reserve_device,
                         .target = on_host ? "" : options.target});
  (on_host ? plan.host : plan.settings[concat("reserved_on_", place.name())]) += bytes;
  if (bytes <= place.budget() || !options.target.empty()) return;
  plan.fits = false;
  throw DoesNotFit(concat(place.name(), " has ", format_bytes(place.budget()),
                          " free, and the judge's process may take ", format_bytes(bytes), ".",
                          describe_others(place.look()), "\nLower its cap, or name another device for it."),
                   plan);
}

[[noreturn]] void refuse_plan(const Job& job, const Plan& plan) {
  const DeviceInfo device = job.placement.look();
  const DevicePlan& own = plan.devices.at(device.name);
  if (own.minimum <= own.budget) {
    Remedies smaller(job);
    const bool has_experts = job.model_config.expert_offload.layers > 0 && job.placement.inherited() == 0;
    if (has_experts) consider_other_weights(smaller, job);
    throw DoesNotFit(
        concat("To fit in ", format_bytes(own.budget), " of ", device.name, " this run needs ", format_bytes(plan.host),
               " of host memory, which is ", format_bytes(host_shortfall(job, plan)),
               " more than the machine or its container has free.\n", "Give it more of either, or shorter rows.",
               has_experts ? "\n" + smaller.text() : ""),
        plan);
  }
  Remedies remedies(job);
  const bool capped = job.options.memory_budget || job.options.gpu_memory_utilization;
  consider_budget(remedies, job, own.minimum);
  // Weights that are loaded already stay as and where they are.
  if (job.placement.inherited() == 0) {
    consider_other_cards(remedies, job);
    consider_shards(remedies, job);
    consider_other_weights(remedies, job);
  }
  remedies.consider_fp8_cache();
  remedies.consider_shorter_sequences();
  throw DoesNotFit(
      concat(device.name, " has ", format_bytes(device.free), " free of ", format_bytes(device.total),
             capped ? concat(", and the budget allows ", format_bytes(own.budget)) : "", "; this run needs at least ",
             format_bytes(own.minimum), ", which is ", format_bytes(own.minimum - own.budget), " more.",
             describe_others(device), "\n", remedies.text(),
             own.minimum <= job.placement.cap() && job.options.wait_for_memory == 0
                 ? "\nwait_for_memory=SECONDS waits for other processes to make room."
                 : ""),
      plan);
}

}  // namespace

PlannedJob lay_out_or_refuse(Job& job) {
  PlannedJob layout = lay_out(job);
  for (Patience patience(job.options); !layout.plan.fits && !job.placement.is_imagined();) {
    const DevicePlan own = layout.plan.devices.at(job.placement.name());
    const DeviceInfo device = job.placement.look();
    if (own.minimum <= own.budget || own.minimum > job.placement.cap() ||
        !patience.wait(concat(device.name, " has ", format_bytes(device.free), " free, and this run needs at least ",
                              format_bytes(own.minimum), ".", describe_others(device)))) {
      break;
    }
    if (job.placement.room() < own.minimum) continue;
    job.placement = Placement(job.options, job.placement.inherited(), &job.placement);
    layout = lay_out(job);
  }
  if (job.options.find_limits) layout.plan.settings.merge(find_limits(job, layout));
  set_reserve_aside(job.options, layout.plan);
  if (!layout.plan.fits) refuse_plan(job, layout.plan);
  return layout;
}

void require_room(const Job& job, const Plan& plan, int64_t bytes) {
  const Placement& placement = job.placement;
  if (placement.look().free < bytes + placement.target().overhead()) refuse_commit(job, plan, bytes);
}

void refuse_commit(const Job& job, Plan plan, int64_t bytes) {
  const DeviceInfo device = job.placement.look();
  plan.fits = false;
  throw DoesNotFit(concat(device.name, " cannot give the ", format_bytes(bytes), " that were planned: since then its ",
                          "free memory has fallen to ", format_bytes(device.free), ".", describe_others(device),
                          "\nStart again, to plan for what is free now, or set wait_for_memory."),
                   std::move(plan));
}

}  // namespace onefit
