// Teaches a model to count token ids upwards with LoRA, then generates from the same weights. No Python is involved.
//
//   train_and_generate MODEL_FOLDER [DEVICE]
//
// A folder that holds only a config.json gets random weights.
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <numeric>

#include "onefit/onefit.h"

namespace {

namespace fs = std::filesystem;

onefit::Tokens count_from(int32_t first, size_t length) {
  onefit::Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

void show_continuation(const char* when, onefit::Engine engine) {
  onefit::Request request{count_from(100, 4), {}};
  request.params.temperature = 0;
  request.params.max_tokens = 8;
  const onefit::Result result = engine.generate({request}).front();
  std::cout << when << " training, 100 101 102 103 goes on with";
  for (const int32_t token : result.completions.front().tokens) std::cout << ' ' << token;
  std::cout << '\n';
}

void run(const fs::path& folder, const std::string& device) {
  onefit::ModelOptions model;
  model.folder = folder;
  model.dummy = std::ranges::none_of(fs::directory_iterator(folder),
                                     [](const auto& file) { return file.path().extension() == ".safetensors"; });
  model.lora = {.r = 16, .lora_alpha = 32, .target_pattern = ".*(proj|fc.|lm_head)"};

  onefit::TrainOptions train;
  train.output_dir = fs::temp_directory_path();
  train.save_strategy = "no";
  train.per_device_train_batch_size = 4;
  train.max_steps = 200;
  train.learning_rate = 1e-2;

  onefit::Rows rows;
  for (int32_t first = 96; first < 104; ++first) rows.push_back({count_from(first, 16), {}});

  // This plans the run, or throws DoesNotFit. No weight has been read yet.
  onefit::Trainer trainer = onefit::Trainer::sft(model, {.device = device}, train, {}, rows);
  std::cout << trainer.engine().plan().table() << "\n\n";

  onefit::Hooks hooks;
  hooks.on_event = [&trainer](onefit::Event event, onefit::Metrics& metrics, onefit::TrainerControl& /*control*/) {
    if (event != onefit::Event::log || !metrics.contains("loss")) return;
    std::cout << "step " << trainer.state().global_step << ": loss " << metrics["loss"] << '\n';
  };
  show_continuation("Before", trainer.engine());
  trainer.train(hooks);
  show_continuation("After", trainer.engine());

  for (const auto& [name, usage] : trainer.engine().memory()) {
    std::cout << name << " peaked at " << onefit::format_bytes(usage.peak) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: train_and_generate MODEL_FOLDER [DEVICE]\n";
    return 2;
  }
  try {
    run(argv[1], argc == 3 ? argv[2] : "");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
