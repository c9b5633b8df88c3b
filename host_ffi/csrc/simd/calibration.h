// The large products of calibrated rounding.
#pragma once

#include "multiply.h"
#include "shuffles.h"

namespace moejax::MOEJAX_ISA {

// The matrix is rows of `Activations` from `quantize_coarsely`, padded to whole tiles.
inline void multiply_coarse(const Product& product) {
  const auto* const rows = reinterpret_cast<const Activations*>(product.tiles);
  multiply_panels<2 * kCoarsePeak + 1>(
      product, kCoarsePeak + 1, [&](Panel& panel, int v, int row, bool) {
        const Activations* const own = rows + int64_t{row} * product.groups + panel.group;
        for (int first = 0; first < kSteps; first += kLanes) {
          U32 words[kLanes];
          for (int i = 0; i < kLanes; ++i)
            words[i] = load<U32>(own[i * product.groups].codes + first);
          transpose(words);
          for (int i = 0; i < kLanes; ++i)
            panel.levels[first + i][v] = (words[i] & 0x7f7f7f7fu) ^ 0x40404040u;
        }
        for (int i = 0; i < kLanes; ++i) panel.scales[v][i] = own[i * product.groups].scale;
      });
}

// For some rows in lanes: what one group of each track has in common with an earlier one, or
// itself.
template <int Tracks>
void pair_groups(const Pairing& job, const F32 (*values)[Tracks], int group, int other,
                 F32 (&products)[Tracks][Tracks]) {
  constexpr int kOutputs = kLanes == 16 ? 8 : 4;
  const int64_t columns = int64_t{job.groups} * kGroup;
  for (int first = other * kGroup; first < (other + 1) * kGroup; first += kOutputs) {
    const float* const moments = job.moments + first * columns;
    F32 pulled[kOutputs][Tracks] = {};
    const auto each = [](auto body) __attribute__((always_inline)) {
      unroll<kOutputs * Tracks>(
          [&]<int I>() __attribute__((always_inline)) { body(I / Tracks, I % Tracks); });
    };
    for (int64_t i = group * kGroup; i < (group + 1) * kGroup; ++i) {
      each([&](int j, int track) {
        pulled[j][track] = fma(values[i][track], splat(moments[j * columns + i]), pulled[j][track]);
      });
    }
    each([&](int j, int track) {
      for (int with = 0; with < Tracks; ++with) {
        products[track][with] =
            fma(pulled[j][track], values[first + j][with], products[track][with]);
      }
    });
  }
}

template <int Parts>
void pair_rows(const Pairing& job, int tile, int row, F32 (*values)[Parts + 1]) {
  const int64_t columns = int64_t{job.groups} * kGroup, size = Parts * job.groups + 1;
  for (int part = 0; part < Parts; ++part) {
    with_decoder(*job.formats[part], [&](const auto& decoder) {
      const int64_t header = scale_bytes(job.groups), group_bytes = decoder.kGroupBytes;
      const uint8_t* const own = job.tiles[part] + tile * (header + job.groups * group_bytes);
      for (int group = 0; group < job.groups; ++group) {
        U32 levels[kSteps];
        decoder.unpack(own + header + group * group_bytes + row * 4, levels, 1);
        const F32 scales = load_bfloat16(own + (group * kTileRows + row) * 2);
        for (int i = 0; i < kGroup; ++i) {
          const I32 level = I32(levels[i % kSteps] >> (i / kSteps * 8) & 0xff);
          values[group * kGroup + i][part] = to_float(level - decoder.format.zero) * scales;
        }
      }
    });
  }
  const float* const weights = job.weights + (tile * kTileRows + row) * columns;
  for (int64_t i = 0; i < columns; ++i) {
    for (int lane = 0; lane < kLanes; ++lane) values[i][Parts][lane] = weights[lane * columns + i];
  }
  float* const output = job.products + tile * size * size * kTileRows + row;
  for (int64_t i = 0; i < size * size; ++i) store(output + i * kTileRows, F32{});
  const auto add = [&](int64_t a, int64_t b, F32 product) {
    float* const place = output + (min(a, size - 1) * size + min(b, size - 1)) * kTileRows;
    store(place, load(place) + product);
  };
  for (int other = 0; other < job.groups; ++other) {
    for (int group = other; group < job.groups; ++group) {
      F32 products[Parts + 1][Parts + 1] = {};
      pair_groups(job, values, group, other, products);
      for (int track = 0; track <= Parts; ++track) {
        for (int with = 0; with <= Parts; ++with) {
          const int a = track * job.groups + group, b = with * job.groups + other;
          add(a, b, products[track][with]);
          if (other != group) add(b, a, products[track][with]);
        }
      }
    }
  }
}

inline void pair_tile(const Pairing& job, int tile, void* scratch) {
  with_constant<2>(job.parts, [&]<int Parts>() {
    for (int row = 0; row < kTileRows; row += kLanes)
      pair_rows<Parts>(job, tile, row, static_cast<F32(*)[Parts + 1]>(scratch));
  });
}

}  // namespace moejax::MOEJAX_ISA
