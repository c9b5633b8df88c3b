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
//
// Costs are integers whose low byte is a branch's code, so one minimum finds both. With levels a
// and b, a branch costs (t - a)^2 + (b^2 - 2tb) + 2ab, of which only a constant depends on both.
struct Trellis {
  static constexpr int kMaxStates = 64;
  static constexpr int32_t kHopeless = 1 << 29;  // No term is larger, so three can be added.

  int kept[2];     // Bits of each plane's window that come from the state,
  int dropped[2];  // and those that the next state lacks.
  int states, seconds;
  float reach;              // No target is farther from zero,
  float unit;               // and this turns a squared error into a cost without its low byte.
  int32_t crossed[16][16];  // 2ab and the code, by second and first window.

  static int fresh_bits(int half_bits, int parity) { return (half_bits + parity) / 2; }

  Trellis(const Rounding& job, int parity) {
    const bool paired = job.half_bits[1] > 0;
    float peaks[2] = {1, 0};
    for (int plane = 0; plane < 2; ++plane) {
      kept[plane] = 4 - fresh_bits(job.half_bits[plane], parity);
      dropped[plane] = fresh_bits(job.half_bits[plane], 1 - parity);
      for (int i = 0; i < 32; ++i)
        peaks[plane] = max(peaks[plane], __builtin_fabsf(job.levels[32 * plane + i]));
    }
    if (!paired) kept[1] = 0;
    seconds = paired ? 16 : 1;
    states = 16 * seconds >> (dropped[0] + dropped[1]);
    const float peak = peaks[0] + peaks[1];
    reach = 1.5f * peak;
    unit = kHopeless / 256 / ((reach + peak) * (reach + peak) * (1 + job.base_weight));
    for (int code = 0; code < 16 * seconds; ++code) {
      const float a = job.levels[parity * 16 + code % 16];
      const float b = job.levels[32 + parity * 16 + code / 16];
      crossed[code / 16][code % 16] = cost_of(splat(2 * a * b))[0] + code;
    }
  }

  MOEJAX_INLINE I32 cost_of(F32 squares) const {
    return I32((U32(fma(squares, splat(unit), splat(kRounder))) - U32(splat(kRounder))) << 8);
  }

  template <typename Code>
  MOEJAX_INLINE Code origin(Code code) const {
    return (code >> 4 & ((1 << kept[1]) - 1)) << kept[0] | (code & ((1 << kept[0]) - 1));
  }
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
    for (I32& cost : costs_) cost = splat(Trellis::kHopeless);
    costs_[0] = I32{}, path.cost = F32{};
    for (int start = 0; start < kGroup; start += kFeedbackBlock) {
      F32 block[2][kFeedbackBlock] = {};
      for (int track = 0; track < tracks_; ++track) {
        std::memcpy(block[track], targets[track] + start, sizeof block[0]);
        if (!job_.feedback) continue;
        feed_back(job_, path.errors[track], group * kGroup, start,
                  (group * kGroup + start) / kFeedbackBlock, block[track]);
      }
      for (int i = 0; i < kFeedbackBlock; ++i) {
        with_constant<4>(trellis_[i % 2].dropped[0], [&]<int Dropped>() {
          path.cost += advance<Dropped>(start + i, block[0][i] * inverse, block[1][i] * inverse);
        });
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
  template <int Dropped>
  F32 advance(int column, F32 sum_target, F32 base_target) {
    const Trellis& trellis = trellis_[column % 2];
    const float* const levels = job_.levels + column % 2 * 16;
    const auto within_reach = [reach = splat(trellis.reach)](F32 x) {
      return min(max(x, -reach), reach);
    };
    const F32 target = within_reach(sum_target), base = within_reach(base_target);
    I32 firsts[16];
    for (int first = 0; first < 16; ++first) {
      const F32 miss = target - levels[first], own = base - levels[first];
      firsts[first] = trellis.cost_of(fma(miss, miss, own * own * job_.base_weight));
    }
    I32* const best = choices_[column];
    for (int state = 0; state < trellis.states; ++state) best[state] = splat(INT32_MAX);
    const int origins = 1 << trellis.kept[1], from_first = (1 << trellis.kept[0]) - 1;
    for (int origin = 0; origin < origins; ++origin) {
      const I32* const before = costs_ + (origin << trellis.kept[0]);
      I32 entries[16];
      unroll<16>([&]<int I>() __attribute__((always_inline)) {
        entries[I] = before[I & from_first] + firsts[I];
      });
      for (int second = origin; second < trellis.seconds; second += origins) {
        const float level = levels[32 + second];
        const I32 own = trellis.cost_of(fma(target, splat(-2 * level), splat(level * level)));
        I32* const after = best + (second >> trellis.dropped[1] << (4 - Dropped));
        unroll<(16 >> Dropped)>([&]<int Next>() __attribute__((always_inline)) {
          I32 least = splat(INT32_MAX);
          unroll<1 << Dropped>([&]<int I>() __attribute__((always_inline)) {
            constexpr int kFirst = Next << Dropped | I;
            const I32 cost = entries[kFirst] + trellis.crossed[second][kFirst];
            least = I ? min(least, cost) : cost;
          });
          after[Next] = min(after[Next], least + own);
        });
      }
    }
    I32 least = best[0];
    for (int state = 1; state < trellis.states; ++state) least = min(least, best[state]);
    const I32 floor = least & ~0xff;
    for (int state = 0; state < trellis.states; ++state) {
      costs_[state] = min((best[state] & ~0xff) - floor, splat(Trellis::kHopeless));
    }
    best_code_ = least & 0xff;
    const F32 beyond = abs(sum_target - target);
    return fma(beyond, beyond + trellis.reach * (2.0f / 3),
               to_float(floor) * (1 / (256 * trellis.unit)));
  }

  // Follows the best path back from column `end` to `start`.
  void trace(int start, int end, const F32* weights, Path& path) const {
    I32 code = best_code_;
    for (int column = end - 1;; --column) {
      path.codes[column] = code;
      if (job_.feedback) {
        const float* levels = job_.levels + column % 2 * 16;
        const F32 base = weights[column] - look_up(levels, code & 15) * path.scale;
        path.errors[0][column] = base - look_up(levels + 32, code >> 4) * path.scale;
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
  I32 costs_[Trellis::kMaxStates];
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
      for (int track = 0; track < smaller(search.tracks(), 2); ++track) {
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
