#include <nanobind/stl/pair.h>

#include <algorithm>

#include "common.h"

namespace onefit::bindings {
namespace {

void bind_options(nb::module_& module) {
  {
    using Bound = LoraOptions;
    nb::class_<Bound>(module, "LoraOptions")
        .def(nb::init<>())
        .def_rw(FIELD(r))
        .def_rw(FIELD(lora_alpha))
        .def_rw(FIELD(lora_dropout))
        .def_rw(FIELD(use_rslora))
        .def_rw(FIELD(use_dora))
        .def_rw(FIELD(bias))
        .def_rw(FIELD(gaussian_start))
        .def_rw(FIELD(target_modules))
        .def_rw(FIELD(target_pattern))
        .def_rw(FIELD(target_parameters))
        .def_rw(FIELD(default_targets))
        .def_rw(FIELD(exclude_modules))
        .def_rw(FIELD(exclude_pattern))
        .def_rw(FIELD(layers_to_transform))
        .def_rw(FIELD(rank_pattern))
        .def_rw(FIELD(alpha_pattern))
        .def_rw(FIELD(trainable_token_indices))
        .def_rw(FIELD(modules_to_save));
  }
  {
    using Bound = QuantizationOptions;
    nb::class_<Bound>(module, "QuantizationOptions")
        .def(nb::init<>())
        .def_rw(FIELD(quant_type))
        .def_rw(FIELD(double_quant))
        .def_rw(FIELD(skip_modules));
  }
  using Sizes = std::vector<int64_t>;
  nb::class_<TensorEntry>(module, "TensorEntry")
      .def(nb::init<std::string, std::string, Sizes, Sizes, std::filesystem::path, int64_t>())
      .def_ro("name", &TensorEntry::name);
  {
    using Bound = ModelOptions;
    nb::class_<Bound>(module, "ModelOptions")
        .def(nb::init<>())
        .def_rw(FIELD(folder))
        .def_rw(FIELD(name))
        .def_rw(FIELD(revision))
        .def_rw(FIELD(dtype))
        .def_rw(FIELD(prefers_fp16))
        .def_rw(FIELD(dummy))
        .def_rw(FIELD(lora))
        .def_rw(FIELD(adapter))
        .def_rw(FIELD(end_tokens))
        .def_rw(FIELD(tokenizer_size))
        .def_rw(FIELD(quantization))
        .def_rw(FIELD(max_input_length))
        .def_rw(FIELD(scalar_head))
        .def_rw(FIELD(pad_token))
        .def_rw(FIELD(vocab_size))
        .def_rw(FIELD(config_overrides))
        .def_rw(FIELD(vision))
        .def_rw(FIELD(tensors))
        .def_rw(FIELD(adapter_tensors));
  }
  {
    using Bound = SpeculativeOptions;
    nb::class_<Bound>(module, "SpeculativeOptions")
        .def(nb::init<>())
        .def_rw(FIELD(method))
        .def_rw(FIELD(num_speculative_tokens))
        .def_rw(FIELD(prompt_lookup_min))
        .def_rw(FIELD(prompt_lookup_max))
        .def_rw(FIELD(adaptive))
        .def_rw(FIELD(model));
  }
  {
    using Bound = EngineOptions;
    nb::class_<Bound>(module, "EngineOptions")
        .def(nb::init<>())
        .def_rw(FIELD(device))
        .def_rw(FIELD(target))
        .def_rw(FIELD(memory_budget))
        .def_rw(FIELD(gpu_memory_utilization))
        .def_rw(FIELD(max_model_len))
        .def_rw(FIELD(max_num_seqs))
        .def_rw(FIELD(max_num_batched_tokens))
        .def_rw(FIELD(generation_device))
        .def_rw(FIELD(host_reserve))
        .def_rw(FIELD(reserve_device))
        .def_rw(FIELD(max_logprobs))
        .def_rw(FIELD(enable_prefix_caching))
        .def_rw(FIELD(kv_cache_dtype))
        .def_rw(FIELD(speculative))
        .def_rw(FIELD(enable_lora))
        .def_rw(FIELD(max_loras))
        .def_rw(FIELD(max_lora_rank))
        .def_rw(FIELD(seed))
        .def_rw(FIELD(wait_for_memory))
        .def_rw(FIELD(on_wait))
        .def_rw(FIELD(find_limits))
        .def_rw(FIELD(tensor_parallel_size))
        .def_rw(FIELD(ddp_timeout))
        .def_rw(FIELD(start_workers))
        .def_rw(FIELD(driver_host));
  }
}

/// `Adapter` is opaque, and nanobind needs a whole type.
struct AdapterHandle {
  std::shared_ptr<const Adapter> adapter;
};

void bind_generation(nb::module_& module) {
  nb::class_<TokenMask>(module, "TokenMask")
      .def("__init__", [](TokenMask* place, const nb::bytes& bits, bool may_end, std::string error) {
        std::vector<uint32_t> words(bits.size() / sizeof(uint32_t));
        std::copy_n(bits.c_str(), words.size() * sizeof(uint32_t), reinterpret_cast<char*>(words.data()));
        new (place) TokenMask{std::move(words), may_end, std::move(error)};
      });
  {
    using Bound = SamplingParams;
    nb::class_<Bound>(module, "SamplingParams")
        .def(nb::init<>())
        .def_rw(FIELD(n))
        .def_rw(FIELD(seed))
        .def_rw(FIELD(temperature))
        .def_rw(FIELD(top_k))
        .def_rw(FIELD(top_p))
        .def_rw(FIELD(min_p))
        .def_rw(FIELD(presence_penalty))
        .def_rw(FIELD(frequency_penalty))
        .def_rw(FIELD(repetition_penalty))
        .def_rw(FIELD(logit_bias))
        .def_rw(FIELD(stop))
        .def_rw(FIELD(stop_token_ids))
        .def_rw(FIELD(ignore_eos))
        .def_rw(FIELD(min_tokens))
        .def_rw(FIELD(max_tokens))
        .def_rw(FIELD(logprobs))
        .def_rw(FIELD(prompt_logprobs))
        .def_rw(FIELD(constraint))
        .def_rw(FIELD(allowed_token_ids))
        .def_rw(FIELD(bad_words_ids))
        .def_rw(FIELD(routed_experts))
        .def("check", &Bound::check);
  }
  nb::class_<AdapterHandle>(module, "Adapter").def("notes", [](const AdapterHandle& handle) {
    return notes_of(*handle.adapter);
  });
  nb::class_<Request>(module, "Request")
      .def(
          "__init__",
          [](Request* place, Tokens prompt, SamplingParams params, const AdapterHandle* given,
             std::vector<Image> images) {
            new (place) Request{std::move(prompt), std::move(params), given != nullptr ? given->adapter : nullptr};
            place->images = share(std::move(images));
          },
          nb::arg("prompt"), nb::arg("params"), nb::arg("adapter").none() = nb::none(),
          nb::arg("images") = std::vector<Image>());
  {
    using Bound = LogProb;
    nb::class_<Bound>(module, "LogProb")
        .def_ro(FIELD(token), nb::rv_policy::copy)
        .def_ro(FIELD(logprob), nb::rv_policy::copy)
        .def_ro(FIELD(rank), nb::rv_policy::copy);
  }
  {
    using Bound = Completion;
    nb::class_<Bound>(module, "Completion")
        .def_ro(FIELD(tokens), nb::rv_policy::copy)
        .def_ro(FIELD(finish_reason), nb::rv_policy::copy)
        .def_ro(FIELD(stop_token), nb::rv_policy::copy)
        .def_ro(FIELD(stop_string), nb::rv_policy::copy)
        .def_ro(FIELD(draft_tokens))
        .def_ro(FIELD(accepted_tokens))
        .def_ro(FIELD(routed_experts), nb::rv_policy::copy)
        .def_ro(FIELD(logprobs), nb::rv_policy::copy)
        .def_ro(FIELD(error), nb::rv_policy::copy);
  }
  {
    using Bound = Result;
    nb::class_<Bound>(module, "Result")
        .def_ro(FIELD(completions), nb::rv_policy::copy)
        .def_ro(FIELD(prompt_logprobs), nb::rv_policy::copy)
        .def_ro(FIELD(cached_tokens), nb::rv_policy::copy);
  }
  {
    using Bound = NewToken;
    nb::class_<Bound>(module, "NewToken")
        .def_ro(FIELD(request), nb::rv_policy::copy)
        .def_ro(FIELD(completion), nb::rv_policy::copy)
        .def_ro(FIELD(token), nb::rv_policy::copy)
        .def_ro(FIELD(last), nb::rv_policy::copy);
  }
}

void set_token_bytes(Engine& engine, const std::vector<nb::bytes>& table) {
  std::vector<std::string> strings;
  strings.reserve(table.size());
  for (const nb::bytes& token : table) strings.emplace_back(token.c_str(), token.size());
  const nb::gil_scoped_release released;
  engine.set_token_bytes(std::move(strings));
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_options(module);
  bind_generation(module);
  {
    using Bound = ParameterCount;
    nb::class_<Bound>(module, "ParameterCount").def_ro(FIELD(total)).def_ro(FIELD(trained));
  }
  module.def("count_parameters", &count_parameters);
  module.def("check_save_quantized", &check_save_quantized);
  module.def("save_quantized", &save_quantized, WithoutGil());
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const ModelOptions&, const EngineOptions&>(), WithoutGil())
      .def("plan", &Engine::plan, nb::rv_policy::copy)
      .def("notes", &Engine::notes)
      .def("adapted_modules", &Engine::adapted_modules)
      .def("load", &Engine::load, nb::arg("listener").none() = nb::none(), WithoutGil())
      .def("estimate_seconds",
           [](const Engine& self, int64_t prompts, int64_t prompt_tokens, int64_t new_tokens, int64_t completions) {
             return self.estimate_seconds({prompts, prompt_tokens, new_tokens, completions});
           })
      .def("memory", &Engine::memory, WithoutGil())
      .def("set_token_bytes", &set_token_bytes)
      .def(
          "open_adapter",
          [](const Engine& engine, const std::filesystem::path& folder, const std::vector<TensorEntry>& tensors) {
            return AdapterHandle{engine.open_adapter(folder, tensors)};
          },
          WithoutGil())
      .def("generate", &Engine::generate, nb::arg("requests"), nb::arg("listener").none(), WithoutGil())
      .def("score", &Engine::score, WithoutGil())
      .def("save", &Engine::save, WithoutGil())
      .def("save_merged", &Engine::save_merged, WithoutGil())
      .def("close", &Engine::close, WithoutGil());
}

}  // namespace onefit::bindings
