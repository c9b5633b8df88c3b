// The operations against scalar twins, without Python, so that they can run under sanitizers and
// emulators. Arguments name instruction sets that must be the ones available.
#include "calibration.h"
#include "dense.h"
#include "fixtures.h"
#include "isa.h"
#include "streams.h"
#include "table.h"

void test_mixers();

namespace {

void test_linear() {
  for (int layout = 0; layout < kLayoutCount; ++layout) {
    const int rows = 75, columns = 161, tokens = layout == 1 ? 101 : 7;
    const RandomStack weights(2, rows, columns, layout, layout);
    const Floats inputs = gaussian(tokens * columns, 1), expected = weights.times(1, inputs);
    for (const InstructionSet& set : instruction_sets()) {
      const std::string name = std::string(set.name) + ", layout " + std::to_string(layout);
      Floats many(tokens * rows), one(rows), row(columns);
      const int32_t id = rows - 1;
      Workspace three(set.name, 3), single(set.name, 1);
      linear(three, weights.stack(), 1, inputs.data(), tokens, 1, many.data());
      linear(single, weights.stack(), 1, inputs.data(), 1, 1, one.data());
      embed(single, weights.stack(), {&id, 1}, row.data());
      expect(relative_error(many, expected) < kInt8Noise, "linear: " + name);
      expect(std::equal(one.begin(), one.end(), many.begin()), "decode equals prefill: " + name);
      expect(relative_error(row, weights.row(0, id)) < 1e-5, "embed: " + name);
    }
  }
}

void test_experts() {
  ExpertCase job;
  const Floats expected = job.twin();
  for (const InstructionSet& set : instruction_sets()) {
    const Floats alone = job.run(set.name, 1);
    expect(relative_error(alone, expected) < 2 * kInt8Noise, std::string("experts: ") + set.name);
    std::vector<std::jthread> callers;
    for (int threads : {3, 3, 3, 64}) {
      callers.emplace_back([&, threads] {
        bool same = true;
        for (int i = 0; i < 10; ++i) same &= job.run(set.name, threads) == alone;
        expect(same, std::string("concurrent callers get one thread's bits: ") + set.name);
      });
    }
  }
  job.locations[1] = 3;
  expect_refusal("a location past the stack", [&] { job.run("portable", 3); });
  job.experts[0] = -1;
  expect_refusal("a negative expert", [&] { job.run("portable", 3); });
}

// One expert's records, laid out as docs/formats.md says.
std::vector<uint8_t> records_of(const RandomStack& residual, const RandomStack& columns) {
  const Stack shape = columns.stack();
  const int lines = 2 * shape.half_bits, slabs = ceil_div(shape.groups, 4);
  std::vector<uint8_t> bytes;
  for (int neuron = 0; neuron < shape.rows; ++neuron) {
    for (int row : {neuron, shape.rows + neuron}) {
      std::ranges::copy(residual.alone(0, row), std::back_inserter(bytes));
    }
    const auto column = columns.alone(0, neuron);
    for (int i = 0; i < 8 * slabs; ++i) {
      bytes.push_back(i < 2 * shape.groups ? column[4 * lines * shape.groups + i] : 0);
    }
    bytes.resize(round_up(bytes.size(), 64));
    for (int i = 0, size = 16 * round_up(lines, 4); i < slabs * size; ++i) {
      const int group = i / size * 4 + i % 4, line = i % size / 64 * 4 + i / 4 % 4;
      const bool real = group < shape.groups && line < lines;
      bytes.push_back(real ? column[(group * lines + line) * 4 + i / 16 % 4] : 0);
    }
  }
  return bytes;
}

void test_neurons(int layout, int width, int inner, int tokens) {
  const RandomStack residual(1, 2 * inner, width, layout, 1), columns(1, inner, width, layout, 2);
  const RandomStack low(1, width, inner, 1, 3);
  const std::vector<uint8_t> bytes = records_of(residual, columns);
  const Records records(residual.description, columns.description, bytes);
  const Floats inputs = gaussian(tokens * width, 1), base = gaussian(tokens * 2 * inner, 2);
  const Floats mixing = gaussian(tokens, 3), added = residual.times(0, inputs);
  const std::vector<int32_t> zeros(tokens), elsewhere(tokens, 1);
  const std::vector<int8_t> actions(tokens, kRefine);
  const auto mask = std::make_unique<bool[]>(tokens * inner);
  Floats expected(tokens * width);
  for (int i = 0; i < inner; ++i) {
    const Floats column = columns.row(0, i);
    for (int t = 0; t < tokens; ++t) {
      if (!(mask[t * inner + i] = (i + t) % (1 + t % 3) == 0)) continue;
      const int at = t * 2 * inner + i;
      const float gate = base[at] + added[at], up = base[at + inner] + added[at + inner];
      const float factor = mixing[t] * gate / (1 + std::exp(-gate)) * up;
      for (int d = 0; d < width; ++d) expected[t * width + d] += factor * column[d];
    }
  }
  const auto run = [&](const char* isa, int threads, int count) {
    Floats gate_up = base, outputs(count * width);
    Workspace workspace(isa, threads);
    finish_experts(workspace, {low.stack(), nullptr, nullptr, {}, &records},
                   {count, 1, zeros.data(), actions.data(), zeros, mask.get(), elsewhere.data()},
                   mixing.data(), inputs.data(), gate_up.data(), outputs.data());
    return outputs;
  };
  for (const InstructionSet& set : instruction_sets()) {
    const std::string name = std::string(set.name) + ", layout " + std::to_string(layout);
    const Floats many = run(set.name, 3, tokens), few = run(set.name, 1, 2);
    // The inputs are rounded, and then the activations, whose peak is up to three times as far out.
    expect(relative_error(many, expected) < 4 * kInt8Noise, "neurons: " + name);
    expect(std::equal(few.begin(), few.end(), many.begin()), "neurons in any batch: " + name);
  }
}

void test_split_head() {
  constexpr int kRows = 301, kColumns = 161, kTokens = 2;
  const RandomStack base(1, kRows, kColumns, 1, 1), whole(1, kRows, kColumns, 9, 2);
  std::vector<uint8_t> rows;
  for (int row = 0; row < kRows; ++row) {
    std::ranges::copy(whole.alone(0, row), std::back_inserter(rows));
    rows.resize(round_up(rows.size(), 64));
  }
  const Floats inputs = gaussian(kTokens * kColumns, 1), offsets(kTokens);
  const std::vector<uint8_t> marks(kTokens * kRows);
  for (const InstructionSet& set : instruction_sets()) {
    Floats rough(kTokens * kRows), exact(rough), found(rough);
    Workspace workspace(set.name, 3);
    linear(workspace, base.stack(), 0, inputs.data(), kTokens, 1, rough.data());
    linear(workspace, whole.stack(), 0, inputs.data(), kTokens, 1, exact.data());
    split_linear(workspace,
                 {base.stack(), whole.stack(), rows.data(), int64_t(rows.size() / kRows), 1, 99},
                 offsets.data(), inputs.data(), marks.data(), kTokens, found.data());
    bool right = true;
    for (int i = 0; i < kTokens * kRows; ++i) {
      const std::span own(&rough[i / kRows * kRows], kRows);
      const bool likely = std::ranges::count_if(own, [&](float x) { return x > rough[i]; }) < 99;
      right &= found[i] == (likely ? exact[i] : rough[i]);
    }
    expect(right, std::string("the split head: ") + set.name);
  }
}

void test_norm_and_encoder() {
  const Floats weights = gaussian(kTileRows * kGroup, 5), feedback(kGroup * kGroup), gains(37, 2);
  Floats levels(64), normalised(37);
  std::vector<int32_t> description = {kTileRows, kGroup, 8, 8, 128};
  for (int i = 0; i < 64; ++i) {
    description.push_back(i < 32 ? i % 16 * 16 : i % 16);
    levels[i] = description.back() - (i < 32 ? 128 : 0);
  }
  for (const InstructionSet& set : instruction_sets()) {
    Workspace workspace(set.name, 1);
    float norm, dot;
    rms_norm(workspace, gains, 0, weights.data(), 1, normalised.data(), &norm);
    float_linear(workspace, normalised.data(), 1, 37, weights.data(), 1, &dot);
    expect(std::abs(dot / norm / std::sqrt(37.0f) - 2) < 1e-5, std::string("norm: ") + set.name);

    std::vector<uint8_t> tile(64 + code_bytes(16));
    const Rounding job{weights.data(),
                       feedback.data(),
                       levels.data(),
                       {&tile[64], &tile[64 + code_bytes(8)]},
                       (uint16_t*)tile.data(),
                       1,
                       1,
                       {8, 8},
                       2,
                       0,
                       1e9,
                       127,
                       0.005};
    set.kernels->round_tile(job, 0, workspace.allocate<std::byte>(3 * 64 * kGroup).data());
    // The rotation keeps the dot products between rows.
    Floats rows(2 * kGroup);
    embed(workspace, Stack(description, tile), std::vector{0, 1}, rows.data());
    const auto gram = [](const Floats& x) {
      const auto dot = [&](int a, int b) {
        return std::inner_product(&x[a], &x[a] + kGroup, &x[b], 0.f);
      };
      return Floats{dot(0, 0), dot(0, kGroup), dot(kGroup, kGroup)};
    };
    expect(relative_error(gram(rows), gram(weights)) < 3e-3, std::string("encoder: ") + set.name);
  }
}

void test_calibration() {
  constexpr int kRows = 35, kOthers = 67, kColumns = 150;
  const Floats left = gaussian(kRows * kColumns, 1), right = gaussian(kOthers * kColumns, 2);
  Floats expected(kRows * kOthers), found(expected.size());
  for (int i = 0; i < kRows * kOthers; ++i) {
    const float* row = &left[i / kOthers * kColumns];
    expected[i] = std::inner_product(row, row + kColumns, &right[i % kOthers * kColumns], 0.0);
  }
  for (const InstructionSet& set : instruction_sets()) {
    Workspace workspace(set.name, 3);
    coarse_product(workspace, left.data(), kRows, right.data(), kOthers, kColumns, found.data());
    // Both sides have twice the noise of int8.
    expect(relative_error(found, expected) < 2 * std::sqrt(2.0 / 12) * 4 / 127,
           std::string("coarse product: ") + set.name);
  }
}

void test_floats() {
  constexpr int kRows = 35, kColumns = 1061, kTokens = 23, kStreams = 5;
  const Floats matrix = gaussian(kRows * kColumns, 1), inputs = gaussian(kTokens * kColumns, 2);
  Floats expected(kTokens * kRows);
  for (int i = 0; i < kTokens * kRows; ++i) {
    const float* row = &matrix[i % kRows * kColumns];
    expected[i] = std::inner_product(row, row + kColumns, &inputs[i / kRows * kColumns], 0.0);
  }
  const Floats logits = gaussian(kTokens * kRows, 3);
  for (const InstructionSet& set : instruction_sets()) {
    for (int threads : {1, 4}) {
      Workspace workspace(set.name, threads);
      Floats many(expected.size()), one(kRows), weights(logits.size());
      float_linear(workspace, matrix.data(), kRows, kColumns, inputs.data(), kTokens, many.data());
      float_linear(workspace, matrix.data(), kRows, kColumns, inputs.data(), 1, one.data());
      expect(relative_error(many, expected) < 1e-5, std::string("float products: ") + set.name);
      expect(std::equal(one.begin(), one.end(), many.begin()),
             std::string("floats in any batch: ") + set.name);

      // Weights are sigmoids, and then a matrix whose rows and columns each sum to 1.
      stream_weights(workspace, {kTokens, kStreams, 60, 0, logits.data(), weights.data()});
      Floats found;
      for (int i = 0; i < kTokens * kStreams; ++i) {
        const int first = i / kStreams * kRows, n = i % kStreams;
        const float* square = &weights[first + 2 * kStreams];
        float row = 0, column = 0;
        for (int k = 0; k < kStreams; ++k)
          row += square[n * kStreams + k], column += square[k * kStreams + n];
        const auto ratio = [&](int at) { return weights[at] * (1 + std::exp(-logits[at])); };
        found.insert(found.end(), {row, column, ratio(first + n), ratio(first + kStreams + n) / 2});
      }
      expect(relative_error(found, Floats(found.size(), 1)) < 1e-5,
             std::string("stream weights: ") + set.name);
    }
  }
  Workspace workspace("portable", 2);
  Floats heads = {1, 2, 3, 4, 5, 6};
  turn_last_neighbours(workspace, Floats{0, 1}.data(), 1, 1, 2, 3, heads.data());
  expect(heads == Floats{1, -3, 2, 4, -6, 5}, "a quarter turn of the last neighbours");
}

void test_table() {
  const ScratchFile file(
      {0, 0, 0x80, 0x3f, 1, 2, 3, 0, 0, 0, 0, 0x3f, 0xfc, 8, 6, 0});  // Scales 1, 1/2.
  const Mapping table(file.path, 1, 8, parse_nodes("0"), 0);
  Workspace workspace("portable", 2);
  Floats found(6);
  look_up(workspace, table, 3, std::vector{1, 0}, found.data());
  expect(found == Floats{-2, 4, 3, 1, 2, 3}, "rows of a table");
  expect_refusal("a row past the table",
                 [&] { look_up(workspace, table, 3, std::vector{2}, found.data()); });
  expect_refusal("another width",
                 [&] { look_up(workspace, table, 5, std::vector{0}, found.data()); });
}

void test_pool() {
  for (const char* nodes : {"0", "0:0:0"}) {
    ThreadPool pool(7, parse_nodes(nodes), Crew{}.spin);
    std::vector<int> runs(100);
    for (int job = 0; job < 1000; ++job) pool.run(job % 100, [&](int task, int) { ++runs[task]; });
    bool once = true;
    for (int task = 0; task < 100; ++task) once &= runs[task] == 10 * (99 - task);
    expect(once, "every task runs once");
  }
  expect(parse_nodes("0-2,5:7") == std::vector<Node>{{0, 1, 2, 5}, {7}}, "lists of CPUs");
  expect_refusal("a backward range", [] { parse_nodes("3-1"); });
}

void test_mapping() {
  const RandomStack weights(3, 150, 33, 1, 6);
  const Stack stack = weights.stack();
  const ScratchFile file(weights.bytes);
  const char* path = file.path;
  for (const char* nodes : {"0", "0:0", "0:0:0:0:0"}) {
    const Mapping mapping(path, stack.tiles(), stack.tile_bytes, parse_nodes(nodes), 1 << 20);
    const Mapping paged(path, stack.tiles(), stack.tile_bytes, parse_nodes(nodes), 0);
    expect(std::ranges::equal(paged.bytes(), weights.bytes), "a pool larger than memory");
    expect(std::ranges::equal(mapping.bytes(), weights.bytes), std::string("mapping on ") + nodes);
  }
  const int32_t handle = open_mapping(path, stack.tiles(), stack.tile_bytes);
  const auto held = find_mapping(handle);
  close_mapping(handle);
  expect(std::ranges::equal(held->bytes(), weights.bytes), "a call keeps its mapping");
  expect_refusal("a closed handle", [&] { find_mapping(handle); });
  expect_refusal("part of a matrix", [&] { open_mapping(path, 7, stack.tile_bytes); });
}

}  // namespace

int main(int count, char** arguments) {
  std::vector<std::string> names;
  for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
  if (count > 1) {
    expect(names == std::vector<std::string>(arguments + 1, arguments + count), "detection");
  }
  test_linear();
  test_experts();
  for (int layout = 0; layout < kLayoutCount; ++layout) test_neurons(layout, 161, 37, 13);
  test_neurons(7, 600, 530, 5);
  test_neurons(7, 33, 20, 2100);  // Too many for each to have outputs of its own.
  test_split_head();
  test_mixers();
  test_floats();
  test_calibration();
  test_table();
  test_norm_and_encoder();
  test_pool();
  test_mapping();
  return report("operations");
}
