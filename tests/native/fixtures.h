// Checks, random weights with a plain decoder, and a small layer of experts.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "experts.h"
#include "mapping.h"

using namespace moejax;
using Floats = std::vector<float>;

inline std::atomic<int> passed, failed;

inline void expect(bool condition, const std::string& what) {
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

inline Floats gaussian(size_t count, int seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

inline double relative_error(const Floats& actual, const Floats& expected) {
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
    for (size_t i = 0; i < bytes.size(); i += 4) {
      const uint32_t word = generator();
      std::memcpy(&bytes[i], &word, 4);
    }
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

  // A row's word of each line of codes, and then its scales.
  std::vector<uint8_t> alone(int index, int row) const {
    const Stack shape = stack();
    const uint8_t* tile = shape.matrix(index) + row / 16 * shape.tile_bytes;
    std::vector<uint8_t> own;
    for (int64_t line = scale_bytes(shape.groups); line < shape.tile_bytes; line += 64) {
      own.insert(own.end(), tile + line + row % 16 * 4, tile + line + row % 16 * 4 + 4);
    }
    for (int i = 0; i < 2 * shape.groups; ++i)
      own.push_back(tile[i / 2 * 32 + row % 16 * 2 + i % 2]);
    own.resize(round_up(own.size(), 4));
    return own;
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
    base_gate_up(workspace, base.stack(), choices, inputs.data(), gate_up.data(), {}, norms.data());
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

struct ScratchFile {
  explicit ScratchFile(const std::vector<uint8_t>& bytes) {
    const int file = mkstemp(path);
    expect(write(file, bytes.data(), bytes.size()) == ssize_t(bytes.size()), "a scratch file");
    close(file);
  }
  ~ScratchFile() { unlink(path); }

  char path[19] = "/tmp/moejax-XXXXXX";
};

// Returns the exit status.
inline int report(const char* suite) {
  std::printf("%s: %d passed, %d failed\n", suite, passed.load(), failed.load());
  return failed > 0;
}
