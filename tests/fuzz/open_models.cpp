// Opens the model of each line, a folder and perhaps an adapter's, and says how that went. Built with sanitizers.
#include <iostream>
#include <sstream>

#include "onefit/onefit.h"

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    onefit::ModelOptions model;
    std::istringstream(line) >> model.folder >> model.adapter;
    try {
      onefit::Engine(model, {.device = "cpu", .max_model_len = 16, .max_num_seqs = 1}).load();
      std::cout << "opened\n";
    } catch (const onefit::Error&) {
      std::cout << "refused\n";
    }
    std::cout.flush();
  }
}
