#include "dense.h"

#include <cmath>
#include <cstring>

#include "check.h"
#include "gathering.h"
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

void turn_last_neighbours(Workspace& workspace, const float* rotary, int pairs, int tokens,
                          int heads, int width, float* values) {
  check(2 * pairs <= width, "the rotary part is wider than the head");
  workspace.stopwatch.begin("rotary");
  workspace.for_each(tokens, int64_t{2} * pairs * heads, [&](int64_t token) {
    const float *cosines = rotary + token * 2 * pairs, *sines = cosines + pairs;
    for (int head = 0; head < heads; ++head) {
      float* x = values + (token * heads + head + 1) * width - 2 * pairs;
      for (int i = 0; i < pairs; ++i) {
        const float even = x[2 * i], odd = x[2 * i + 1];
        x[2 * i] = even * cosines[i] - odd * sines[i];
        x[2 * i + 1] = odd * cosines[i] + even * sines[i];
      }
    }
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

void split_linear(Workspace& workspace, const SplitMatrix& matrix, const float* offsets,
                  const float* inputs, const uint8_t* marks, int tokens, float* outputs) {
  constexpr int kPiece = kGatheredTiles * kTileRows;
  const int rows = matrix.base.rows, columns = matrix.base.columns, groups = matrix.base.groups;
  check(matrix.whole.rows == rows && matrix.whole.columns == columns, "a base differs in shape");
  check(matrix.stride > 0 && matrix.rank > 0 && matrix.rank <= ceil_div(rows, matrix.stride),
        "a rank is out of range");
  linear(workspace, matrix.base, 0, inputs, tokens, 1, outputs);

  workspace.stopwatch.begin("the head's likeliest rows");
  const int sampled = ceil_div(rows, matrix.stride);
  const auto samples = workspace.allocate<float>(size_t(tokens) * sampled);
  const auto lists = workspace.allocate<int32_t>(size_t(tokens) * rows);
  const auto counts = workspace.allocate<int>(tokens);
  const auto rounded = workspace.allocate<Activations>(size_t(tokens) * groups);
  workspace.for_each(tokens, rows, [&](int64_t token) {
    float* const own = outputs + token * rows;
    const std::span sample = samples.subspan(token * sampled, sampled);
    const uint8_t* const marked = marks + token * rows;
    for (int i = 0, row = 0; i < sampled; ++i, row += matrix.stride)
      sample[i] = marked[row] ? -INFINITY : std::max(-INFINITY, own[row]);  // NaN has no order.
    std::ranges::nth_element(sample, sample.begin() + matrix.rank - 1, std::greater());
    const float least = sample[matrix.rank - 1], offset = offsets[token];
    int32_t* const list = &lists[token * rows];
    int count = 0;
    for (int first = 0; first < rows; first += kRun) {
      bool wanted[kRun];
      const int size = std::min(kRun, rows - first);
      for (int64_t i = 0, row = first; i < size; ++i, ++row) {
        wanted[i] =
            ((own[row] >= least) | ((marked[row] & kRaised) > 0)) & !(marked[row] & kBanned);
        own[row] += offset;
      }
      count += workspace.kernels.list_marked(wanted, size, first, list + count);
    }
    counts[token] = count;
    workspace.kernels.quantize(inputs + token * columns, columns, &rounded[token * groups]);
  });

  const auto pieces = workspace.allocate<std::pair<int, Picked>>(tokens * ceil_div(rows, kPiece));
  Picked all{matrix.rows, matrix.row_size, lists.data(), 0};
  int count = 0;
  for (int token = 0; token < tokens; ++token) {
    std::memmove(&lists[all.count], &lists[int64_t{token} * rows], counts[token] * sizeof lists[0]);
    all.count += counts[token];
    for (int first = all.count - counts[token]; first < all.count; first += kPiece)
      pieces[count++] = {token, part_of(all, first, kPiece)};
  }
  workspace.stopwatch.count_bytes(all.count * matrix.row_size);
  const Gathering gathering(workspace, all, matrix.row_size);
  workspace.pool().run(count, [&](int task, int thread) {
    const auto& [token, picked] = pieces[task];
    float products[kPiece];
    const Operand operand{&rounded[int64_t{token} * groups], products, 1.0f};
    workspace.kernels.multiply_rows({
        .format = &matrix.whole.format,
        .picked = picked,
        .upcoming = gathering.after(thread, picked.indices - all.indices, picked.count),
        .prefetched = int(matrix.row_size),
        .rows_per_entry = 1,
        .groups = groups,
        .operands = &operand,
        .operand_count = 1,
        .scratch = nullptr,
    });
    for (int i = 0; i < picked.count; ++i)
      outputs[int64_t{token} * rows + picked.indices[i]] = products[i];
  });
}

void float_linear(Workspace& workspace, const float* matrix, int rows, int columns,
                  const float* inputs, int tokens, float* outputs) {
  workspace.stopwatch.begin("router");
  workspace.stopwatch.count_bytes(sizeof(float) * rows * columns);
  const int groups = ceil_div(tokens, kFloatTokens);
  const bool plenty = ceil_div(rows, kFloatRows) * groups >= 4 * workspace.pool().threads();
  const int piece = tokens == 1 ? (rows > 32 ? 8 : 4) : plenty ? kFloatRows : kFloatRows / 4;
  check(ceil_div(rows, piece) * groups < 1 << 30, "too many tokens in a call");
  workspace.for_each(ceil_div(rows, piece) * groups, int64_t{piece} * columns, [&](int index) {
    const int64_t row = index / groups * piece, token = index % groups * kFloatTokens;
    const int count = std::min<int>(piece, rows - row);
    const float* own = matrix + row * columns;
    if (tokens == 1)
      return workspace.kernels.multiply_floats(own, count, columns, inputs, outputs + row);
    workspace.kernels.multiply_float_block(own, count, columns, inputs + token * columns,
                                           std::min<int>(kFloatTokens, tokens - token),
                                           outputs + token * rows + row, rows);
  });
}

}  // namespace moejax
