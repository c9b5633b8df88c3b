// Tasks divide a state's columns, which never meet, so the thread count cannot change a result.
#include "recurrence.h"

#include <algorithm>
#include <cmath>

#include "check.h"

namespace moejax {
namespace {

// One sequence's tokens in a step.
struct Run {
  int entry;
  bool fresh;
  std::span<const int32_t> tokens;
};

// Also zeroes the `width` outputs of each padding token.
std::span<const Run> find_runs(Workspace& workspace, const Recurrence& job, int64_t width,
                               float* outputs) {
  const auto order = workspace.allocate<int32_t>(job.tokens);
  size_t live = 0, count = 0;
  for (int token = 0; token < job.tokens; ++token) {
    check(job.sequences[token] < std::ssize(job.table), "a token's sequence is not in the cache");
    if (job.sequences[token] >= 0) {
      order[live++] = token;
    } else {
      std::fill_n(outputs + token * width, width, 0.0f);
    }
  }
  std::ranges::sort(order.first(live), {},
                    [&](int token) { return std::pair(job.sequences[token], token); });
  const auto runs = workspace.allocate<Run>(live);
  for (size_t first = 0, end = 0; first < live; first = end) {
    const int sequence = job.sequences[order[first]], entry = job.table[sequence];
    while (end < live && job.sequences[order[end]] == sequence) ++end;
    check(entry >= 0 && entry < job.entries, "the table points outside the cache");
    check(std::ranges::count(runs.first(count), entry, &Run::entry) == 0,
          "two sequences share one state");
    runs[count++] = {entry, job.positions[order[first]] == 0, order.subspan(first, end - first)};
  }
  return runs.first(count);
}

}  // namespace

void convolve(Workspace& workspace, const Recurrence& job, const float* taps, const float* inputs,
              float* outputs) {
  check(job.heads == 1 && job.rows < kMaxTaps, "a convolution has too many taps, or heads");
  workspace.stopwatch.begin("convolution");
  const auto runs = find_runs(workspace, job, job.columns, outputs);
  const int64_t width = round_up(job.columns, kStrip);
  constexpr int kChannels = 8 * kStrip;
  const int blocks = ceil_div(job.columns, kChannels);
  workspace.for_each(runs.size() * blocks, kChannels * (job.rows + job.tokens), [&](int task) {
    const Run& run = runs[task / blocks];
    const int first = task % blocks * kChannels;
    float* state = job.state + run.entry * (job.rows * width);
    for (int row = 0; run.fresh && row < job.rows; ++row) {
      std::fill_n(state + row * width + first, std::min<int64_t>(kChannels, width - first), 0.0f);
    }
    workspace.kernels.convolve({run.tokens.data(), int(run.tokens.size()), job.rows + 1, first,
                                std::min(first + kChannels, job.columns), job.columns, width, taps,
                                inputs, state, outputs});
  });
}

void pool(Workspace& workspace, const Recurrence& job, int block, bool overlap, const float* values,
          const float* logits, float* outputs) {
  check(job.heads == 1 && job.rows == 3, "pooling keeps three rows");
  check(block > 0 && !(overlap && job.columns % 2), "a block is empty, or its halves are unequal");
  workspace.stopwatch.begin("pooling");
  const int half = overlap ? job.columns / 2 : 0, results = job.columns - half;
  const auto runs = find_runs(workspace, job, results, outputs);
  const int64_t width = round_up(job.columns, kStrip);
  constexpr int kChannels = 4 * kStrip;
  const int pieces = ceil_div(results, kChannels);
  workspace.for_each(runs.size() * pieces, int64_t{4} * kChannels * job.tokens, [&](int task) {
    const Run& run = runs[task / pieces];
    const int first = task % pieces * kChannels;
    workspace.kernels.pool({run.tokens.data(), job.positions, int(run.tokens.size()), block, first,
                            std::min(first + kChannels, results), job.columns, half, width, values,
                            logits, job.state + run.entry * (job.rows * width), outputs});
  });
}

void delta_rule(Workspace& workspace, const Recurrence& job, int key_heads, const float* qkv,
                const float* decays, int decay_count, const float* rates, float* outputs) {
  check(key_heads > 0 && job.heads % key_heads == 0, "value heads must be a multiple of key heads");
  check(decay_count == 1 || decay_count == job.rows, "a head has one decay, or one for each row");
  workspace.stopwatch.begin("delta rule");
  const int64_t key_dim = job.rows, all_keys = key_heads * key_dim;
  const int64_t all_values = int64_t{job.heads} * job.columns, width = 2 * all_keys + all_values;
  const auto runs = find_runs(workspace, job, all_values, outputs);

  // [key_heads][tokens][key, query][key_dim], so that a task reads one stream.
  float* scaled = workspace.allocate<float>(2 * all_keys * job.tokens).data();
  workspace.for_each(key_heads * job.tokens, 2 * key_dim, [&](int64_t index) {
    const int64_t head = index / job.tokens, token = index % job.tokens;
    for (const int is_query : {0, 1}) {
      const float* x = qkv + token * width + !is_query * all_keys + head * key_dim;
      float squares;
      workspace.kernels.multiply_floats(x, 1, key_dim, x, &squares);
      const float gain = 1 / std::sqrt((squares + 1e-6f) * (is_query ? key_dim : 1));
      for (int d = 0; d < key_dim; ++d) scaled[(2 * index + is_query) * key_dim + d] = x[d] * gain;
    }
  });

  const int strips = ceil_div(job.columns, kStrip), each = job.heads * strips;
  const int64_t strip_size = key_dim * kStrip;
  workspace.stopwatch.count_bytes(runs.size() * each * strip_size * sizeof(float));
  const int64_t room = round_up(2 * key_dim, 32);
  float* scratch = workspace.allocate<float>(room * workspace.pool().threads()).data();
  workspace.for_each(runs.size() * each, strip_size * job.tokens, [&](int task, int thread) {
    const Run& run = runs[task / each];
    const int64_t head = task % each / strips, strip = task % strips;
    const int64_t column = head * job.columns + strip * kStrip;
    float* state = job.state + ((head * job.entries + run.entry) * strips + strip) * strip_size;
    if (run.fresh) std::fill_n(state, strip_size, 0.0f);
    workspace.kernels.delta_rule({
        .tokens = run.tokens.data(),
        .count = int(run.tokens.size()),
        .key_dim = job.rows,
        .columns = std::min<int>(kStrip, job.columns - strip * kStrip),
        .heads = job.heads,
        .key_stride = 2 * key_dim,
        .value_stride = width,
        .output_stride = all_values,
        .keys = scaled + head / (job.heads / key_heads) * job.tokens * 2 * key_dim,
        .values = qkv + 2 * all_keys + column,
        .decays = decays + head * decay_count,
        .rates = rates + head,
        .state = state,
        .outputs = outputs + column,
        .scratch = decay_count > 1 ? scratch + thread * room : nullptr,
    });
  });
}

}  // namespace moejax
