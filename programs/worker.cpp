#include "onefit/worker.h"

int main() { return onefit::run_worker(); }
