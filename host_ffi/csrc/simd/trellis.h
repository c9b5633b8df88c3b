// The encoder: a Viterbi search over both planes at once, with one matrix row in each lane.
//
// It minimises (t_sum - first - second)^2 + base_weight * (t_base - first)^2 over a group, where
// each target is the weight plus the feedback of its own earlier errors. Feedback moves between
// blocks of 16 columns, from the path that is best so far.
#pragma once

#include "vector.h"

namespace moejax::MOEJAX_ISA {

constexpr int kFeedbackBlock = 16;

// The branches at columns of one parity. A state is the part of each plane's window that the next
// column's window shares; a branch's code holds the first plane's window in its low four bits.
struct Trellis {
  struct Branch {
    float level;
    int32_t code;
    int32_t entry;  // Index of the cost of entering it: the second plane's state and first window.
  };
  int kept[2];  // Bits of each plane's window that come from the state.
  int states, fan_in;
  Branch branches[256];  // Ordered by the state they lead to.

  static int fresh_bits(int half_bits, int parity) { return (half_bits + parity) / 2; }

  Trellis(const Rounding& job, int parity) {
    const bool paired = job.half_bits[1] > 0;
    int dropped[2];
    for (int plane = 0; plane < 2; ++plane) {
      kept[plane] = 4 - fresh_bits(job.half_bits[plane], parity);
      dropped[plane] = fresh_bits(job.half_bits[plane], 1 - parity);
    }
    if (!paired) kept[1] = 0;
    const int codes = paired ? 256 : 16;
    fan_in = 1 << (dropped[0] + dropped[1]);
    states = codes / fan_in;
    int filled[kMaxStates] = {};
    for (int code = 0; code < codes; ++code) {
      const int first = code & 15, second = code >> 4;
      const int next = (second >> dropped[1]) << (4 - dropped[0]) | first >> dropped[0];
      const float level = job.levels[parity * 16 + first] + job.levels[32 + parity * 16 + second];
      branches[next * fan_in + filled[next]++] = {level, code,
                                                  (second & ((1 << kept[1]) - 1)) * 16 + first};
    }
  }

  template <typename Code>
  MOEJAX_INLINE Code origin(Code code) const {
    return (code >> 4 & ((1 << kept[1]) - 1)) << kept[0] | (code & ((1 << kept[0]) - 1));
  }

  static constexpr int kMaxStates = 64;
};

// One group's path at one scale. Track 0 is the sum of the planes; track 1 is the first alone.
struct Path {
  I32 codes[kGroup];
  F32 errors[2][kGroup];
  F32 scale, cost;
};

// Adds to a block of targets the feedback of `count` errors, the first of which is column `from`.
MOEJAX_INLINE void feed_back(const Rounding& job, const F32* errors, int from, int count, int block,
                             F32* targets) {
  constexpr int kSums = kLanes == 16 ? 16 : 8;
  const float* gains = job.feedback + (int64_t(block) * job.groups * kGroup + from) * 16;
  for (int first = 0; first < kFeedbackBlock; first += kSums) {
    F32 sums[kSums];
    for (int j = 0; j < kSums; ++j) sums[j] = targets[first + j];
    for (int i = 0; i < count; ++i) {
#pragma GCC unroll 16
      for (int j = 0; j < kSums; ++j) {
        sums[j] = fma(errors[i], splat(gains[i * 16 + first + j]), sums[j]);
      }
    }
    for (int j = 0; j < kSums; ++j) targets[first + j] = sums[j];
  }
}

class GroupSearch {
 public:
  explicit GroupSearch(const Rounding& job)
      : job_(job), trellis_{{job, 0}, {job, 1}}, tracks_(job.base_weight > 0 ? 2 : 1) {}

  int tracks() const { return tracks_; }

  // `targets` already has the feedback of earlier groups. Fills in `path` at its scale.
  void run(int group, const F32* weights, const F32 (*targets)[kGroup], Path& path) {
    const F32 inverse = path.scale > 1e-30f ? 1.0f / path.scale : F32{};
    for (F32& cost : costs_) cost = splat(1e30f);
    costs_[0] = path.cost = F32{};
    for (int start = 0; start < kGroup; start += kFeedbackBlock) {
      F32 block[2][kFeedbackBlock] = {};
      for (int track = 0; track < tracks_; ++track) {
        std::memcpy(block[track], targets[track] + start, sizeof block[0]);
        if (!job_.feedback) continue;
        feed_back(job_, path.errors[track], group * kGroup, start,
                  (group * kGroup + start) / kFeedbackBlock, block[track]);
      }
      for (int i = 0; i < kFeedbackBlock; ++i) {
        path.cost += advance(start + i, block[0][i] * inverse, block[1][i] * inverse);
      }
      // Paths merge within a few columns, so a tentative trace needs only one block more.
      const int end = start + kFeedbackBlock;
      if (end == kGroup) {
        trace(0, end, weights, path);
      } else if (job_.feedback) {
        trace(max(0, start - kFeedbackBlock), end, weights, path);
      }
    }
    path.cost *= path.scale * path.scale;
  }

 private:
  // Extends every state's best path by one column. Returns what the best of all costs more.
  F32 advance(int column, F32 sum_target, F32 base_target) {
    const Trellis& trellis = trellis_[column % 2];
    F32 entries[8 * 16];
    for (int first = 0; first < 16; ++first) {
      const F32 miss = base_target - job_.levels[column % 2 * 16 + first];
      const F32 cost = miss * miss * job_.base_weight;
      for (int second = 0; second < 1 << trellis.kept[1]; ++second) {
        entries[second * 16 + first] = costs_[trellis.origin(second * 16 + first)] + cost;
      }
    }
    // A cost's low byte is replaced by its branch's code, so one integer minimum finds both.
    const auto total = [&](const Trellis::Branch& branch) {
      const F32 miss = sum_target - branch.level;
      return (I32(fma(miss, miss, entries[branch.entry])) & ~0xff) | branch.code;
    };
    I32 least = splat(INT32_MAX);
    const Trellis::Branch* branch = trellis.branches;
    for (int state = 0; state < trellis.states; ++state) {
      I32 best = splat(INT32_MAX);
      for (int i = 0; i < trellis.fan_in; i += 2, branch += 2) {
        best = min(best, min(total(branch[0]), total(branch[1])));
      }
      choices_[column][state] = best;
      least = min(least, best);
    }
    const F32 floor = F32(least & ~0xff);
    for (int state = 0; state < trellis.states; ++state) {
      costs_[state] = F32(choices_[column][state] & ~0xff) - floor;
    }
    best_code_ = least & 0xff;
    return floor;
  }

  static MOEJAX_INLINE F32 level_of(const float* table, I32 window) {
    F32 level{};
    for (int i = 0; i < 16; ++i) level = window == i ? splat(table[i]) : level;
    return level;
  }

  // Follows the best path back from column `end` to `start`.
  void trace(int start, int end, const F32* weights, Path& path) const {
    I32 code = best_code_;
    for (int column = end - 1;; --column) {
      path.codes[column] = code;
      if (job_.feedback) {
        const float* levels = job_.levels + column % 2 * 16;
        const F32 base = weights[column] - level_of(levels, code & 15) * path.scale;
        path.errors[0][column] = base - level_of(levels + 32, code >> 4) * path.scale;
        path.errors[1][column] = base;
      }
      if (column == start) return;
      const I32 state = trellis_[column % 2].origin(code);
      for (int i = 0; i < trellis_[(column - 1) % 2].states; ++i) {
        code = state == i ? choices_[column - 1][i] : code;
      }
      code &= 0xff;
    }
  }

  const Rounding& job_;
  const Trellis trellis_[2];
  const int tracks_;
  F32 costs_[Trellis::kMaxStates];
  I32 choices_[kGroup][Trellis::kMaxStates];
  I32 best_code_;
};

inline F32 first_scale(const Rounding& job, const F32* targets) {
  F32 peak{}, squares{}, rms;
  for (int i = 0; i < kGroup; ++i) peak = max(peak, abs(targets[i]));
  const F32 inverse = peak > 1e-30f ? 1.0f / peak : F32{};
  for (int i = 0; i < kGroup; ++i) squares += (targets[i] * inverse) * (targets[i] * inverse);
  for (int lane = 0; lane < kLanes; ++lane) rms[lane] = __builtin_sqrtf(squares[lane] / kGroup);
  return peak * max(rms / job.spread, splat(1.0f / job.reach));
}

inline void keep_cheaper(const Path& path, bool errors, Path& best) {
  const I32 cheaper = path.cost < best.cost;
  for (int i = 0; i < kGroup; ++i) {
    best.codes[i] = cheaper ? path.codes[i] : best.codes[i];
    for (int track = 0; errors && track < 2; ++track) {
      best.errors[track][i] = cheaper ? path.errors[track][i] : best.errors[track][i];
    }
  }
  best.scale = cheaper ? path.scale : best.scale;
  best.cost = cheaper ? path.cost : best.cost;
}

// Writes the newest bits of each window into the streams that decoder.h reads.
inline void write_plane(const I32* codes, int plane, int half_bits, uint8_t* output) {
  U32 lines[17] = {};
  for (int column = 0; column < kGroup; ++column) {
    const int step = column % 32, quarter = column / 32, bit = step * half_bits / 2;
    const U32 window = U32(codes[column] >> (4 * plane)) & 15u;
    const U32 fresh = window >> (4 - Trellis::fresh_bits(half_bits, step % 2)) << bit % 8;
    lines[bit / 8] |= (fresh & 0xffu) << (8 * quarter);
    lines[bit / 8 + 1] |= (fresh >> 8) << (8 * quarter);
  }
  for (int line = 0; line < 2 * half_bits; ++line) store(output + line * 64, lines[line]);
}

inline void round_tile(const Rounding& job, int tile, void* scratch) {
  const int64_t columns = int64_t(job.groups) * kGroup;
  F32* const weights = static_cast<F32*>(scratch);
  F32* const errors[2] = {weights + columns, weights + 2 * columns};
  GroupSearch search(job);
  for (int row = 0; row < kTileRows; row += kLanes) {
    const float* source = job.weights + (tile * kTileRows + row) * columns;
    for (int64_t i = 0; i < columns; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) weights[i][lane] = source[lane * columns + i];
    }
    for (int group = 0; group < job.groups; ++group) {
      const int start = group * kGroup;
      F32 targets[2][kGroup];
      for (int track = 0; track < search.tracks(); ++track) {
        std::memcpy(targets[track], weights + start, sizeof targets[0]);
        for (int i = 0; job.feedback && i < kGroup; i += kFeedbackBlock) {
          feed_back(job, errors[track], 0, start, (start + i) / kFeedbackBlock, targets[track] + i);
        }
      }
      const F32 centre = first_scale(job, targets[0]);
      Path best, other;
      for (int attempt = 0; attempt < job.attempts; ++attempt) {
        Path& path = attempt == 0 ? best : other;
        const F32 scale = centre * (1.0f + job.scale_step * (attempt - (job.attempts - 1) * 0.5f));
        path.scale = F32((U32(scale) + 0x8000u) & 0xffff0000u);
        search.run(group, weights + start, targets, path);
        if (attempt > 0) keep_cheaper(other, job.feedback != nullptr, best);
      }
      for (int track = 0; job.feedback && track < search.tracks(); ++track) {
        std::memcpy(errors[track] + start, best.errors[track], sizeof best.errors[0]);
      }
      const int64_t index = int64_t(tile) * job.groups + group;
      store(job.scales + index * kTileRows + row,
            __builtin_convertvector(U32(best.scale) >> 16, U16));
      for (int plane = 0; plane < 2 && job.half_bits[plane] > 0; ++plane) {
        write_plane(best.codes, plane, job.half_bits[plane],
                    job.codes[plane] + index * code_bytes(job.half_bits[plane]) + row * 4);
      }
    }
  }
}

}  // namespace moejax::MOEJAX_ISA
