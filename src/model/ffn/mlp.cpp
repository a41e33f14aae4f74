#include "model/ffn/mlp.h"

#include "model/branch.h"

namespace onefit {

Mlp Mlp::add(const TableWriter& writer, const Options& options) {
  const int64_t rows = (options.gated ? 2 : 1) * options.width / std::ssize(options.in);
  std::vector<Slice> slices;
  slices.reserve(options.in.size());
  for (const std::string& name : options.in) slices.push_back({name, rows});
  return {writer.add_linear(slices, writer.hidden_size, options.bias),
          writer.add_linear({{options.out, writer.hidden_size}}, options.width, options.bias), options.activation,
          options.gated};
}

void Mlp::shard(ModuleTable& table, int shards) const {
  table[in].make_column_parallel(AxisSharding(gated ? 2 : 1, split_evenly(table[out].cols, shards, "inner columns")));
  table[out].make_row_parallel(shards);
}

Value& Mlp::forward(const Branch& branch) const {
  return branch.output(
      out, linear_activate(branch.context, branch.model[in], branch.input(), activation, gated, product_scale));
}

}  // namespace onefit
