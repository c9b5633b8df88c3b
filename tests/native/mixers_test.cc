// The operations on a mixer's state, against scalar twins.
#include "attention.h"
#include "fixtures.h"
#include "indexer.h"
#include "isa.h"
#include "recurrence.h"

namespace {

// With `chosen_rows` in a page, each token chooses all but a few of the entries.
void test_attention(bool latent, int window, int chosen_rows = 0, bool bytes = false) {
  const int rows = chosen_rows ? chosen_rows : kPage, stride = kPage / rows;
  constexpr int kTokens = 135, kHeads = 3, kDim = 38, kTurned = 18;
  const int planes = latent ? 1 : 2, row = (kHeads + planes) * kDim;
  const int value_dim = latent ? kDim - kTurned : kDim;
  const Floats qkv = gaussian(kTokens * row, 4);
  Floats rotary(kTokens * kTurned), expected(kTokens * kHeads * value_dim);
  std::vector<int32_t> sequences(kTokens), positions(kTokens), table = {1, 0};
  std::vector<int32_t> chosen(kTokens * kTokens, -1);
  Floats totals;
  for (int t = 0; t < kTokens; ++t) {
    positions[t] = t;
    std::fill_n(&rotary[t * kTurned], kTurned / 2, 1.0f);
    for (int h = 0; h < kHeads; ++h) {
      float total = 0, *output = &expected[(t * kHeads + h) * value_dim];
      for (int p = std::max(0, t + 1 - window); p <= t; ++p) {
        if ((p + 1) % stride || (chosen_rows && (p + t) % 50 == 0)) continue;
        chosen[t * kTokens + p] = p / stride;
        const float *query = &qkv[t * row + h * kDim], *key = &qkv[p * row + kHeads * kDim];
        const float weight = std::exp(0.2f * std::inner_product(query, query + kDim, key, 0.0f));
        total += weight;
        for (int d = 0; d < value_dim; ++d)
          output[d] += weight * key[(latent ? kTurned : kDim) + d];
      }
      for (int d = 0; total > 0 && d < value_dim; ++d) output[d] /= total;
      totals.push_back(total);
    }
  }
  const auto run = [&](const char* isa, int threads) {
    std::vector<uint16_t> cache(2 * planes * rows * entry_words(bytes ? 64 : 48, bytes));
    Floats outputs(expected.size());
    Workspace workspace(isa, threads);
    Floats logs(kTokens * kHeads);
    attend(workspace, {{kTokens, sequences.data(), positions.data(), table.data(), 1, 2,
                        cache.data(), 2, rows},
                       kHeads,
                       1,
                       kDim,
                       kTurned,
                       latent,
                       window,
                       0.2f,
                       qkv.data(),
                       rotary.data(),
                       outputs.data(),
                       logs.data(),
                       chosen_rows ? kTokens : -1,
                       chosen.data(),
                       bytes});
    for (float& each : logs) each = std::exp(each);
    return std::pair(outputs, logs);
  };
  const double noise = bytes ? 4 / 127.0 / std::sqrt(6) : 0x1p-10;  // Of keys and of values.
  for (const InstructionSet& set : instruction_sets()) {
    const auto whole = run(set.name, 3);
    expect(relative_error(whole.second, totals) < 2 * noise,
           std::string("softmax's sums: ") + set.name);
    expect(relative_error(whole.first, expected) < noise, std::string("attention: ") + set.name);
    expect(run(set.name, 64) == whole, std::string("attention by page: ") + set.name);
  }
  table[1] = 2;
  expect_refusal("a page outside the cache", [&] { run("portable", 3); });
}

// One sequence, in the second entry of a state that holds rubbish at first.
void test_recurrences(int decay_count) {
  constexpr int kTokens = 9, kHeads = 2, kKey = 5, kValue = 37, kRow = 2 * kKey + kHeads * kValue;
  const Floats qkv = gaussian(kTokens * kRow, 7), taps = gaussian(3 * kRow, 8);
  Floats decays = gaussian(kTokens * kHeads * decay_count, 9);
  for (float& decay : decays) decay = std::exp(-0.2f * std::abs(decay));
  const Floats rates(kTokens * kHeads, 0.6f);
  Floats convolved(qkv.size()), read(kTokens * kHeads * kValue), matrices(kHeads * kValue * kKey);
  for (int t = 0; t < kTokens; ++t) {
    for (int c = 0; c < kRow; ++c) {
      float sum = 0;
      for (int n = std::max(0, 2 - t); n < 3; ++n)
        sum += taps[n * kRow + c] * qkv[(t + n - 2) * kRow + c];
      convolved[t * kRow + c] = sum / (1 + std::exp(-sum));
    }
    const float *query = &qkv[t * kRow], *key = query + kKey, *values = key + kKey;
    const auto dot = [](const float* a, const float* b) {
      return std::inner_product(a, a + kKey, b, 0.f);
    };
    const float key_length = std::sqrt(dot(key, key) + 1e-6f);
    for (int c = 0; c < kHeads * kValue; ++c) {
      float* column = &matrices[c * kKey];
      const float* decay = &decays[(t * kHeads + c / kValue) * decay_count];
      for (int k = 0; k < kKey; ++k) column[k] *= decay[k % decay_count];
      const float change = 0.6f * (values[c] - dot(column, key) / key_length);
      for (int k = 0; k < kKey; ++k) column[k] += change * key[k] / key_length;
      read[t * kHeads * kValue + c] =
          dot(column, query) / std::sqrt((dot(query, query) + 1e-6f) * kKey);
    }
  }
  std::vector<int32_t> sequences(kTokens), positions(kTokens), table = {1};
  std::iota(positions.begin(), positions.end(), 0);
  const auto run = [&](const char* isa, int threads) {
    Workspace workspace(isa, threads);
    Floats inputs(2 * 2 * round_up(kRow, kStrip), NAN),
        state(kHeads * 2 * kKey * round_up(kValue, kStrip), NAN);
    std::pair results{Floats(convolved.size()), Floats(read.size())};
    convolve(workspace,
             {kTokens, sequences.data(), positions.data(), table, inputs.data(), 1, 2, 2, kRow},
             taps.data(), qkv.data(), results.first.data());
    delta_rule(
        workspace,
        {kTokens, sequences.data(), positions.data(), table, state.data(), kHeads, 2, kKey, kValue},
        1, qkv.data(), decays.data(), decay_count, rates.data(), results.second.data());
    return results;
  };
  for (const InstructionSet& set : instruction_sets()) {
    const auto found = run(set.name, 3);
    expect(relative_error(found.first, convolved) < 1e-5, std::string("convolution: ") + set.name);
    expect(relative_error(found.second, read) < 1e-5, std::string("delta rule: ") + set.name);
    expect(run(set.name, 1) == found, std::string("recurrences on one thread: ") + set.name);
  }
  table[0] = 2;
  expect_refusal("an entry outside the state", [&] { run("portable", 3); });
}

// Small integers make scores exact, and often equal.
void test_choosing(int rows, int count) {
  constexpr int kTokens = 300, kHeads = 7, kDim = 3;
  Floats keys = gaussian(kTokens * kDim, 1), queries = gaussian(kTokens * kHeads * kDim, 2);
  Floats weights = gaussian(kTokens * kHeads, 3);
  for (Floats* all : {&keys, &queries, &weights}) {
    for (float& x : *all) x = std::round(x);
  }
  const int stride = kPage / rows;
  std::vector<int32_t> sequences(kTokens), positions(kTokens), table = {1, 2, 0}, expected;
  for (int t = 0; t < kTokens; ++t) {
    positions[t] = t;
    Floats scores((t + 1) / stride);
    for (size_t i = 0; i < scores.size() * kHeads; ++i) {
      const float* key = &keys[((i / kHeads + 1) * stride - 1) * kDim];
      const int head = t * kHeads + i % kHeads;
      const float product = std::inner_product(key, key + kDim, &queries[head * kDim], 0.0f);
      scores[i / kHeads] += weights[head] * std::max(0.0f, product);
    }
    std::vector<int32_t> best(scores.size());
    std::iota(best.begin(), best.end(), 0);
    std::ranges::stable_sort(best, {}, [&](int i) { return -scores[i]; });
    best.resize(count, -1);
    std::ranges::sort(best, {}, [](int i) { return unsigned(i); });
    expected.insert(expected.end(), best.begin(), best.end());
  }
  for (const InstructionSet& set : instruction_sets()) {
    std::vector<uint16_t> cache(3 * rows * 16);
    std::vector<int32_t> chosen(expected.size());
    Workspace workspace(set.name, 3);
    choose(workspace, {{kTokens, sequences.data(), positions.data(), table.data(), 1, 3,
                        cache.data(), 3, rows},
                       kHeads,
                       kDim,
                       count,
                       keys.data(),
                       queries.data(),
                       weights.data(),
                       chosen.data()});
    expect(chosen == expected, std::string("choosing: ") + set.name);
  }
}

void test_pooling(bool overlap) {
  constexpr int kTokens = 11, kChannels = 42, kBlock = 4;
  const Floats values = gaussian(kTokens * kChannels, 1), logits = gaussian(kTokens * kChannels, 2);
  const int half = overlap * kChannels / 2;
  Floats expected;
  for (int t = 0; t < kTokens; ++t) {
    for (int c = half; c < kChannels; ++c) {
      const int first = t / kBlock * kBlock;
      float total = 0, sum = 0;
      for (int p = std::max(0, first - overlap * kBlock); p <= t; ++p) {
        const int at = p * kChannels + c - (p < first) * half;
        total += std::exp(logits[at]), sum += std::exp(logits[at]) * values[at];
      }
      expected.push_back(sum / total);
    }
  }
  std::vector<int32_t> sequences(kTokens), positions(kTokens), table = {0};
  std::iota(positions.begin(), positions.end(), 0);
  for (const InstructionSet& set : instruction_sets()) {
    Floats state(3 * round_up(kChannels, kStrip), NAN), found(expected.size());
    Workspace workspace(set.name, 3);
    pool(workspace,
         {kTokens, sequences.data(), positions.data(), table, state.data(), 1, 1, 3, kChannels},
         kBlock, overlap, values.data(), logits.data(), found.data());
    expect(relative_error(found, expected) < 1e-5, std::string("pooling: ") + set.name);
  }
}

}  // namespace

void test_mixers() {
  test_attention(false, 1000);
  test_attention(false, 3);
  test_attention(true, 1000);
  test_attention(true, 3);
  test_attention(false, 1000, kPage);
  test_attention(true, 1000, 32);
  test_attention(false, 1000, 0, true);
  test_attention(true, 70, 0, true);
  test_recurrences(1);
  test_recurrences(5);
  test_choosing(kPage, 20);
  test_choosing(4, 3);
  test_pooling(false);
  test_pooling(true);
}
