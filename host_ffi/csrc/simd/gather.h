// Products of rows that are stored one by one. Any sixteen are turned into a tile in the cache, so
// the kernels for tiles serve them, and give the same bits.
#pragma once

#include "multiply.h"
#include "shuffles.h"

namespace moejax::MOEJAX_ISA {

// Past its end, a list goes on into the upcoming one, and then repeats the last.
MOEJAX_INLINE const uint8_t* entry_at(const Picked& picked, const Picked& upcoming, int index) {
  if (index < picked.count) return picked.at(index);
  return upcoming.at(smaller(index - picked.count, upcoming.count - 1));
}

// Writes a tile's bytes, and more after them, for which `gathering_bytes` leaves room.
inline void gather_tile(const uint8_t* const* rows, int groups, int code_lines, uint8_t* tile) {
  uint8_t* const codes = tile + scale_bytes(groups);
  const int scale_lines = ceil_div(groups, 2);
  for (int line = 0; line < code_lines + scale_lines; line += kLanes) {
    for (int row = 0; row < kTileRows; row += kLanes) {
      U32 words[kLanes];
      unroll<kLanes>([&]<int I>() { words[I] = load<U32>(rows[row + I] + line * 4); });
      transpose(words);
      unroll<kLanes>([&]<int I>() { store(codes + (line + I) * 64 + row * 4, words[I]); });
    }
  }
  for (int line = 0; line < scale_lines; ++line) {
    for (int row = 0; row < kTileRows; row += kLanes) {
      const U32 pairs = load<U32>(codes + (code_lines + line) * 64 + row * 4);
      store(tile + line * 64 + row * 2, __builtin_convertvector(pairs, U16));
      store(tile + line * 64 + 32 + row * 2, __builtin_convertvector(pairs >> 16, U16));
    }
  }
}

inline void multiply_rows(const GatheredProduct& job) {
  const int half_bits = kLayouts[job.format->layout][0] + kLayouts[job.format->layout][1];
  const int64_t size = bytes_of_tile(job.groups, half_bits),
                row_size = row_bytes(job.groups, half_bits);
  const int tiles = job.operand_count <= kFewTokens ? 1 : kGatheredTiles;
  const int per_entry = job.rows_per_entry, entries = tiles * kTileRows / per_entry;
  const int entry_lines = ceil_div(job.entry_bytes, 64), lines = tiles * size / 64;
  const int distance = entries * (size < 2 * kPrefetchBytes && tiles == 1 ? 2 : 1);
  auto* const foreseen = reinterpret_cast<const uint8_t**>(job.scratch);
  uint8_t* const gathered = job.scratch + round_up(kGatheredTiles * size / 8, 64);

  for (int first = 0; first < job.picked.count; first += entries) {
    const int count = smaller(entries, job.picked.count - first);
    // The multiplication prefetches one line for each that it reads. Any others are asked for now.
    int listed = count * lines / entries - count * entry_lines;
    for (int i = 0; i < count; ++i) {
      const uint8_t* entry = entry_at(job.picked, job.upcoming, first + distance + i);
      for (int line = 0; line < entry_lines; ++line, ++listed) {
        if (listed < 0) __builtin_prefetch(entry + line * 64, 0, 2);
        if (listed >= 0) foreseen[listed] = entry + line * 64;
      }
    }
    while (listed < lines) foreseen[listed++] = gathered;
    for (int tile = 0; tile * kTileRows < count * per_entry; ++tile) {
      const uint8_t* rows[kTileRows];
      for (int i = 0; i < kTileRows; ++i) {
        const int row = smaller(tile * kTileRows + i, count * per_entry - 1);
        rows[i] =
            job.picked.at(first + (row >> (per_entry - 1))) + (row & (per_entry - 1)) * row_size;
      }
      gather_tile(rows, job.groups, job.groups * 2 * half_bits, gathered + tile * size);
    }
    multiply({
        .format = job.format,
        .tiles = gathered,
        .upcoming = gathered,
        .foreseen = foreseen,
        .tile_bytes = size,
        .groups = job.groups,
        .first_row = first * per_entry,
        .rows = count * per_entry,
        .operands = job.operands,
        .operand_count = job.operand_count,
        .accumulate = false,
    });
  }
}

inline int list_marked(const bool* marks, int size, int first, int32_t* indices) {
  int count = 0;
  for (int i = 0; i < size; ++i) {
    indices[count] = first + i;
    count += marks[i];
  }
  return count;
}

inline void refine_activations(Nonlinearity function, const Picked& picked, const float* residuals,
                               int width, float* gate_up, float* output) {
  for (int first = 0; first < picked.count; first += kLanes) {
    const int count = smaller(kLanes, picked.count - first);
    float gates[kLanes] = {}, ups[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      float* const own = gate_up + picked.indices[first + i];
      gates[i] = own[0] + residuals[2 * (first + i)];
      ups[i] = own[width] + residuals[2 * (first + i) + 1];
      own[0] = 0;
    }
    store_up_to(output + first, activated(function, load(gates), load(ups)), count);
  }
}

}  // namespace moejax::MOEJAX_ISA
