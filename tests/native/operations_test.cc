// The operations against scalar twins, without Python, so that they can run under sanitizers and
// emulators. Arguments name instruction sets that must be the ones available.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "attention.h"
#include "dense.h"
#include "experts.h"
#include "isa.h"
#include "mapping.h"

using namespace moejax;
using Floats = std::vector<float>;

namespace {

std::atomic<int> passed, failed;

void expect(bool condition, const std::string& what) {
  ++(condition ? passed : failed);
  if (!condition) std::printf("FAILED: %s\n", what.c_str());
}

template <typename Body>
void expect_refusal(const std::string& what, Body body) {
  bool refused = false;
  try {
    body();
  } catch (const std::exception&) {
    refused = true;
  }
  expect(refused, what + " is refused");
}

Floats gaussian(size_t count, int seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

double relative_error(const Floats& actual, const Floats& expected) {
  double miss = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    miss += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(miss / size);
}

// Rounding a rotated group to int8 leaves at most about 4 / 127 / sqrt(12) of it as noise.
constexpr double kInt8Noise = 0.0091;

// A stack of random codes and tables, and a decoder that follows docs/formats.md bit by bit.
struct RandomStack {
  RandomStack(int count, int rows, int columns, int layout, int seed) {
    std::mt19937 generator(seed);
    const int first = kLayouts[layout][0], second = kLayouts[layout][1];
    const int limit = level_limit(first, second), groups = ceil_div(columns, kGroup);
    description = {rows, columns, first, second, limit / 2};
    for (int i = 0; i < 64; ++i) {
      const int top = second ? limit / 2 : i < 32 ? limit : 0;
      description.push_back(generator() % (top + 1));
    }
    const int64_t tile_bytes = scale_bytes(groups) + groups * code_bytes(first + second);
    bytes.resize(count * ceil_div(rows, kTileRows) * tile_bytes);
    for (uint8_t& byte : bytes) byte = generator();
    for (size_t tile = 0; tile < bytes.size(); tile += tile_bytes) {
      for (int i = 0; i < groups * kTileRows; ++i) bytes[tile + 2 * i + 1] = second ? 0x3b : 0x3c;
    }
  }

  Stack stack() const { return Stack(description, bytes); }

  Floats row(int index, int row) const {
    constexpr uint64_t kSigns[] = {0x243f6a8885a308d3, 0x13198a2e03707344};
    const Stack shape = stack();
    const uint8_t* tile = shape.matrix(index) + row / 16 * shape.tile_bytes;
    const uint8_t* codes = tile + scale_bytes(shape.groups);
    Floats weights(shape.groups * kGroup);
    for (int group = 0; group < shape.groups; ++group) {
      std::vector<int> levels(kGroup, -description[4]);
      for (int plane = 0; plane < 2 && description[2 + plane]; ++plane) {
        const int half_bits = description[2 + plane], lines = 2 * half_bits;
        for (int column = 0; column < kGroup; ++column) {
          int window = 0;
          for (int i = 0, bit = (column + 1) * half_bits / 2 - 4; i < 4; ++i, ++bit) {
            if (bit < 0) continue;
            const uint8_t byte = codes[bit / 8 % lines * 64 + row % 16 * 4 + bit / 8 / lines];
            window |= (byte >> bit % 8 & 1) << i;
          }
          levels[column] += description[5 + plane * 32 + column % 2 * 16 + window];
        }
        codes += code_bytes(half_bits);
      }
      const uint8_t* bits = tile + (group * 16 + row % 16) * 2;
      const float scale = std::bit_cast<float>(uint32_t(bits[0] << 16 | bits[1] << 24));
      for (unsigned i = 0; i < kGroup; ++i) {
        int sum = 0;
        for (unsigned j = 0; j < kGroup; ++j)
          sum += std::popcount(i & j) % 2 ? -levels[j] : levels[j];
        weights[group * kGroup + i] =
            (kSigns[i / 64] >> i % 64 & 1 ? -sum : sum) * scale / std::sqrt(128.0f);
      }
    }
    weights.resize(shape.columns);
    return weights;
  }

  Floats times(int index, const Floats& inputs) const {
    const size_t rows = description[0], columns = description[1], tokens = inputs.size() / columns;
    Floats outputs(tokens * rows);
    for (size_t r = 0; r < rows; ++r) {
      const Floats weights = row(index, r);
      for (size_t i = 0; i < inputs.size(); ++i) {
        outputs[i / columns * rows + r] += weights[i % columns] * inputs[i];
      }
    }
    return outputs;
  }

  std::vector<int32_t> description;
  std::vector<uint8_t> bytes;
};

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
      linear(three, weights.stack(), 1, inputs.data(), tokens, many.data());
      linear(single, weights.stack(), 1, inputs.data(), 1, one.data());
      embed(single, weights.stack(), {&id, 1}, row.data());
      expect(relative_error(many, expected) < kInt8Noise, "linear: " + name);
      expect(std::equal(one.begin(), one.end(), many.begin()), "decode equals prefill: " + name);
      expect(relative_error(row, weights.row(0, id)) < 1e-5, "embed: " + name);
    }
  }
}

struct ExpertCase {
  static constexpr int kWidth = 96, kInner = 33, kTokens = 3;
  RandomStack base{3, 2 * kInner, kWidth, 1, 1}, residual{3, 2 * kInner, kWidth, 2, 2};
  RandomStack low{3, kWidth, kInner, 1, 3}, high{3, kWidth, kInner, 5, 4};
  std::vector<int32_t> experts = {0, 1, 1, 2, 2, 1}, locations = {2, 0, 1};
  std::vector<int8_t> actions = {kRefine, kBase, kRefine, kSkip, kBase, kBase};
  Floats inputs = gaussian(kTokens * kWidth, 2), mixing = gaussian(kTokens * 2, 3);

  Floats run(const char* isa, int threads) const {
    const Choices choices{kTokens, 2, experts.data(), actions.data(), locations};
    const Stack residuals = residual.stack(), highs = high.stack();
    Floats gate_up(kTokens * 4 * kInner), norms(kTokens * 2), outputs(kTokens * kWidth);
    Workspace workspace(isa, threads);
    base_gate_up(workspace, base.stack(), choices, inputs.data(), gate_up.data(), norms.data());
    finish_experts(workspace, {low.stack(), &residuals, &highs}, choices, mixing.data(),
                   inputs.data(), gate_up.data(), outputs.data());
    return outputs;
  }

  Floats twin() const {
    Floats outputs(kTokens * kWidth);
    for (int choice = 0; choice < kTokens * 2; ++choice) {
      if (actions[choice] == kSkip) continue;
      const int index = locations[experts[choice]], refined = actions[choice] == kRefine;
      const auto start = inputs.begin() + choice / 2 * kWidth;
      const Floats x(start, start + kWidth), a = base.times(index, x), b = residual.times(index, x);
      Floats hidden(kInner);
      for (int i = 0; i < kInner; ++i) {
        const float gate = a[i] + refined * b[i], up = a[kInner + i] + refined * b[kInner + i];
        hidden[i] = gate / (1 + std::exp(-gate)) * up;
      }
      const Floats y = (refined ? high : low).times(index, hidden);
      for (int i = 0; i < kWidth; ++i) outputs[choice / 2 * kWidth + i] += mixing[choice] * y[i];
    }
    return outputs;
  }
};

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

void test_attention() {
  constexpr int kTokens = 135, kHeads = 3, kDim = 18, kRow = (kHeads + 2) * kDim;
  const Floats qkv = gaussian(kTokens * kRow, 4);
  Floats rotary(kTokens * kDim), expected(kTokens * kHeads * kDim);
  std::vector<int32_t> sequences(kTokens), positions(kTokens), table = {1, 0};
  for (int t = 0; t < kTokens; ++t) {
    positions[t] = t;
    std::fill_n(&rotary[t * kDim], kDim / 2, 1.0f);
    for (int h = 0; h < kHeads; ++h) {
      float total = 0, *output = &expected[(t * kHeads + h) * kDim];
      for (int p = 0; p <= t; ++p) {
        const float *query = &qkv[t * kRow + h * kDim], *key = &qkv[p * kRow + kHeads * kDim];
        const float weight = std::exp(0.3f * std::inner_product(query, query + kDim, key, 0.0f));
        total += weight;
        for (int d = 0; d < kDim; ++d) output[d] += weight * key[kDim + d];
      }
      for (int d = 0; d < kDim; ++d) output[d] /= total;
    }
  }
  const auto run = [&](const char* isa, int threads) {
    std::vector<uint16_t> cache(2 * 2 * kPage * 32);
    Floats outputs(expected.size());
    Workspace workspace(isa, threads);
    attend(workspace, {kTokens, kHeads, 1, kDim, 0.3f, qkv.data(), rotary.data(), sequences.data(),
                       positions.data(), table.data(), 1, 2, cache.data(), 2, outputs.data()});
    return outputs;
  };
  for (const InstructionSet& set : instruction_sets()) {
    const Floats whole = run(set.name, 3);
    expect(relative_error(whole, expected) < 0x1p-10, std::string("attention: ") + set.name);
    expect(run(set.name, 64) == whole, std::string("attention by page: ") + set.name);
  }
  table[1] = 2;
  expect_refusal("a page outside the cache", [&] { run("portable", 3); });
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

void test_pool() {
  for (const char* nodes : {"0", "0:0:0"}) {
    ThreadPool pool(7, parse_nodes(nodes));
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
  char path[] = "/tmp/moejax-XXXXXX";
  const int file = mkstemp(path);
  expect(write(file, weights.bytes.data(), weights.bytes.size()) > 0, "a scratch file");
  close(file);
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
  unlink(path);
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
  test_attention();
  test_norm_and_encoder();
  test_pool();
  test_mapping();
  std::printf("native: %d passed, %d failed\n", passed.load(), failed.load());
  return failed > 0;
}
