#include "dense.h"

#include "check.h"
#include "products.h"

namespace moejax {

void embed(Workspace& workspace, const Stack& table, std::span<const int32_t> ids, float* outputs) {
  for (int32_t id : ids) check(id >= 0 && id < table.rows, "a token id is outside the vocabulary");
  workspace.stopwatch.begin("embedding");
  const uint8_t* matrix = table.matrix(0);
  workspace.for_each(ids.size(), table.columns, [&](int64_t token) {
    workspace.kernels.decode_row(table.format, matrix + ids[token] / kTileRows * table.tile_bytes,
                                 ids[token] % kTileRows, table.columns,
                                 outputs + token * table.columns);
  });
}

void rms_norm(Workspace& workspace, std::span<const float> gains, float epsilon,
              const float* inputs, int tokens, float* outputs, float* norms) {
  workspace.stopwatch.begin("norms");
  const int width = gains.size();
  workspace.for_each(tokens, width, [&](int64_t token) {
    norms[token] = workspace.kernels.rms_norm(inputs + token * width, gains.data(), width, epsilon,
                                              outputs + token * width);
  });
}

void linear(Workspace& workspace, const Stack& stack, int layer, const float* inputs, int tokens,
            int heads, float* outputs) {
  const int64_t rows = int64_t{tokens} * heads;
  if (rows == 0) return;
  check(rows < 1 << 30 && layer >= 0 && layer < (1 << 30) / heads, "a layer is out of range");
  workspace.stopwatch.begin("linear", stack.rows, stack.columns);
  Activations* activations = workspace.allocate<Activations>(rows * stack.groups).data();
  const auto operands = workspace.allocate<Operand>(rows);
  workspace.for_each(rows, stack.columns, [&](int64_t row) {
    const int64_t place = row % heads * tokens + row / heads;  // A head's are consecutive.
    Activations* input = activations + place * stack.groups;
    workspace.kernels.quantize(inputs + row * stack.columns, stack.columns, input);
    operands[place] = {input, outputs + row * stack.rows, 1.0f};
  });
  const auto terms = workspace.allocate<Term>(heads);
  for (int head = 0; head < heads; ++head) {
    terms[head] = {&stack, stack.matrix(layer * heads + head),
                   operands.subspan(head * tokens, tokens)};
  }
  multiply(workspace, terms, Outputs::kOverwrite);
}

void float_linear(Workspace& workspace, const float* matrix, int rows, int columns,
                  const float* inputs, int tokens, float* outputs) {
  workspace.stopwatch.begin("router");
  workspace.stopwatch.count_bytes(sizeof(float) * rows * columns);
  constexpr int kRows = 8;
  workspace.for_each(ceil_div(rows, kRows) * tokens, int64_t{kRows} * columns, [&](int index) {
    const int64_t row = index / tokens * kRows, token = index % tokens;
    workspace.kernels.multiply_floats(matrix + row * columns, std::min<int>(kRows, rows - row),
                                      columns, inputs + token * columns,
                                      outputs + token * rows + row);
  });
}

}  // namespace moejax
