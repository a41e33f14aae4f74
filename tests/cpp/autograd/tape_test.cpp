#include <deque>

#include "formulas.h"
#include "nn/linear.h"

namespace onefit::test {
namespace {

constexpr int64_t kRows = 12, kWidth = 16, kRank = 8;

Table plus(Table a, const Table& b) {
  add(a, b);
  return a;
}

/// A linear module with LoRA, on the host.
struct Adapted {
  Table weight, a, b;

  Table operator()(const Table& x) const { return plus(matmul(x, weight), matmul(matmul(x, a), b)); }
};

}  // namespace

// out = first(x) + last(silu(second(x))). The first two put their ranks into the same columns beside x, and whichever
// goes backward first must leave x for the other.
TEST_P(OpTest, TwoAdaptedLinearModulesReadOneValue) {
  const ModuleSpec spec{ModuleKind::linear, {{"any", kWidth}}, kWidth};
  std::deque<Module> modules;
  std::vector<Adapted> host;
  for (int i = 0; i < 3; ++i) {
    Lora lora{.a = random(kRank, kWidth, 0.25, dtype(), 0), .b = random(kWidth, kRank, 0.25, dtype(), 0)};
    lora.stacked_a = {put(get(lora.a), DType::f32, 0), {put({kRank, kWidth}, DType::f32, 0)}};
    lora.slices = {
        {.a = lora.stacked_a, .b = {put(get(lora.b), DType::f32, 0), {put({kWidth, kRank}, DType::f32, 0)}}}};
    const Tensor weight = random(kWidth, kWidth, 0.25, dtype(), 0);
    const Module module{.spec = &spec, .weight = Weight(weight), .lora = lora};
    modules.push_back(module);
    host.push_back({get(weight), get(lora.a), get(lora.b)});
  }

  Tape tape(device(), {dtype(), kRows, kRank}, true);
  const NnContext context{device(), tape, {}};
  Value& x = tape.make(random(kRows, kWidth, 1, dtype(), kRank), true);
  const Table input = get(x.data);
  Value& first = linear(context, modules[0], {x});
  Value& second = linear_activate(context, modules[1], {x}, Activation::silu, false);
  Value& out = add_linear(context, first, modules[2], second, false);
  const auto formula = [&host](const Table& t) {
    return plus(host[0](t), host[2](activated(host[1](t), Activation::silu, false)));
  };
  constexpr double kSlack = 8;  // for the roundings of several ops in a row
  EXPECT_TRUE(matches(out.data, formula(input), kSlack));

  out.grad = random(kRows, kWidth, 1, dtype(), kRank);
  const Table d_out = get(out.grad);
  tape.backward();
  EXPECT_TRUE(matches(x.grad, slope(input, d_out, formula), kSlack));
  for (size_t i = 0; i < modules.size(); ++i) {
    const LoraSlice& slice = modules[i].lora->slices[0];
    for (const auto& [grad, matrix] : {std::pair{slice.a.grad, &host[i].a}, {slice.b.grad, &host[i].b}}) {
      const Table value = *matrix;
      const Table expected = slope(value, d_out, [&, matrix = matrix](const Table& t) {
        *matrix = t;
        return formula(input);
      });
      *matrix = value;
      // It is fp32, but made of rounded activations.
      EXPECT_TRUE(matches(grad, expected, dtype() == DType::f32 ? kSlack : 400 * kSlack)) << "module " << i;
    }
  }
}

}  // namespace onefit::test
