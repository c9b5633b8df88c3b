// What one instruction set provides: single-threaded kernels on arguments already checked.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moejax {

constexpr int kTileRows = 16;  // Matrix rows that are interleaved in one 64-byte line.
constexpr int kGroup = 128;    // Columns that share a rotation and a scale.
constexpr int kPage = 128;     // Positions in one page of the attention cache.
constexpr int kMaxHeadDim = 640;
// Queries that take a page while it is in a core's cache, if its keys lie in blocks or in rows.
constexpr int kMaxQueries = 32, kMaxRowQueries = 128;
constexpr int kScaled = 32;  // Values of an 8-bit entry that share a scale.
constexpr int kStrip = 32;   // Columns of a fixed-size state that lie together.
constexpr int kMaxTaps = 16, kMaxStreams = 8;
constexpr int kKeyBlock = 16;    // Keys that are interleaved in a page.
constexpr int kBlocksAhead = 8;  // Of keys, that a kernel may read or prefetch past its last.
constexpr int kRowsAhead = 4;
constexpr float kNothing = -1e30f;  // The logarithm of an empty sum.
constexpr int kSlabGroups = 4;      // Groups of a neuron's column that are interleaved in a slab.
constexpr int kSlab = kSlabGroups * kGroup;
constexpr int kColumnBlock = 128;  // Neurons whose activations share a rounding step.
constexpr int kRun = 512;          // Neurons that are cut into such blocks.
constexpr int kMostSlabs = 8;      // That a kernel sums at once.
constexpr int kCoarsePeak = 63;    // Of inputs that may also serve as a matrix's levels.
constexpr int kFloatRows = 24, kFloatTokens = 4;
constexpr int kGatheredTiles = 4, kSpareBytes = 1024;
constexpr int kGatherAhead = 16384;  // Bytes of scattered entries that are asked for in advance.
constexpr int kUnpackedPairBytes = 2 * (kGroup + sizeof(float));  // For one group of two rows.

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Every pair of plane rates that has a decoder, in half bits per weight. 0 is no second plane.
constexpr int kLayouts[][2] = {{3, 0}, {4, 0}, {5, 0}, {6, 0}, {4, 3}, {4, 4},
                               {4, 5}, {4, 6}, {5, 6}, {4, 8}, {8, 8}};
constexpr int kLayoutCount = sizeof(kLayouts) / sizeof(kLayouts[0]);

// The largest level a layout may decode to. Narrow levels let AVX2 add products in 16 bits.
constexpr int level_limit(int first, int second) {
  return second == 0 ? 31 : first + second < 16 ? 127 : 255;
}

// One plane's levels by [n][column % 2][its window, rotated left by n bits].
using Tables = uint8_t[4][2][16];

// A weight is scale * (sum over planes of tables[plane][0][column % 2][window] - zero).
// docs/formats.md describes the bytes.
struct Format {
  int layout;  // Index into kLayouts.
  int zero;
  Tables tables[2];
};

constexpr int64_t scale_bytes(int groups) { return round_up(groups * kTileRows * 2, 64); }
constexpr int64_t code_bytes(int half_bits) { return half_bits * kTileRows * kGroup / 16; }
constexpr int64_t bytes_of_tile(int groups, int half_bits) {
  return scale_bytes(groups) + groups * code_bytes(half_bits);
}
// Of a row that is stored alone: its word of each line of a tile's codes, and then its scales.
constexpr int64_t row_bytes(int groups, int half_bits) {
  return groups * code_bytes(half_bits) / kTileRows + round_up(groups * 2, 4);
}
constexpr int64_t slab_bytes(int half_bits) { return round_up(half_bits, 2) * kSlab / 16; }

// The 16-bit words of an attention entry: float16 values, or else bytes and then bfloat16 scales.
constexpr int entry_words(int width, bool bytes) {
  return bytes ? width / 2 + width / kScaled : width;
}

// One token's rotated inputs to one group. Byte 4 * i + j holds input 32 * j + i.
struct Activations {
  int32_t codes[kGroup / 4];
  float scale;
  int32_t sum;
};

// One token's part in a product.
struct Operand {
  const Activations* input;
  float* output;
  float gain;  // Used when accumulating.
};

// Some consecutive tiles of one packed matrix, times some tokens.
struct Product {
  const Format* format;
  const uint8_t* tiles;
  const uint8_t* upcoming;  // Where this thread will probably read next; only prefetched.
  int64_t tile_bytes;
  int groups;
  int first_row;
  int rows;
  const Operand* operands;
  int operand_count;
  bool accumulate;  // output += gain * product, instead of output = product.
};

// Some entries of an array.
struct Picked {
  const uint8_t* base;
  int64_t stride;
  const int32_t* indices;
  int count;

  __attribute__((always_inline)) const uint8_t* at(int i) const {
    return base + indices[i] * stride;
  }
};

// Some tokens times the one or two rows with which each picked entry starts, which fill at most
// kGatheredTiles tiles. Their products are
// written in that order. Up to 60 bytes after a row are read.
struct GatheredProduct {
  const Format* format;
  Picked picked, upcoming;
  int prefetched;  // Bytes of each later entry, for one token: its rows, and what shares their
                   // lines.
  int rows_per_entry, groups;
  const Operand* operands;
  int operand_count;
  uint8_t* scratch;  // Room for those tiles and kSpareBytes, if there are several operands.
};

// Some tokens times the two rows with which one record starts. Their inputs are stretched.
struct PairProduct {
  const Format* format;
  const uint8_t *rows, *upcoming;
  int groups;
  const Operand* operands;
  int operand_count;
  void* scratch;  // kUnpackedPairBytes for each group, up to a multiple of kTileRows.
};

// One token's part in a sum of columns. Its output is whole slabs, rotated and in the kernel's
// order.
struct Weighing {
  const float* activations;
  float* output;
  float gain;
};

// Some slabs of up to kColumnBlock columns. A picked entry starts at the first of these slabs.
struct ColumnSum {
  const Format* format;
  Picked picked, upcoming;
  int64_t scales_offset;  // From there to that slab's scales.
  int first_slab, slabs;
  const Weighing* operands;
  int operand_count;
  bool accumulate;  // output += gain * sum, instead of output = sum.
};

// Softmax attention of one query over some positions, not yet normalised.
struct PartialAttention {
  float maximum;
  float total;
  float* values;  // A multiple of 16.
};

// The positions of a page that a query sees. With none, its result is not written.
struct Visible {
  int first, end;
};

// Queries of one key-value head, for up to kPage entries. Widths are multiples of 16, or of kScaled
// if the entries are `bytes`.
struct Querying {
  int width, value_width;
  bool bytes;
  const Visible* visible;
  PartialAttention* results;
  int count;
};

// A page has blocks of kKeyBlock keys, in which each value and each scale of theirs is interleaved.
// Then it has the entries of the values.
struct PageAttention : Querying {
  const float* queries;  // [count][width], already scaled.
  const uint16_t* page;
  const uint16_t* upcoming;  // The next page; only prefetched.
};

// A query from `to_shorts`.
struct alignas(64) ShortQuery {
  int16_t codes[kMaxHeadDim];
  float scale;
};

// A thread's scratch memory for `RowAttention`. Rows are padded so that they share no cache sets.
struct alignas(64) RowScratch {
  int16_t entries[kPage][kMaxHeadDim + 32];
  int32_t strip[kMaxHeadDim / 2 * 64];
  float scores[kMaxRowQueries][kPage];
  int16_t weights[kMaxRowQueries][kPage];
};

// Each key is an entry. Its value is `value_offset` words on or, if that is 0, the key's last part.
struct RowAttention : Querying {
  const ShortQuery* queries;
  const uint16_t* const* rows;  // The kRowsAhead after the last visible one may be read.
  int value_offset;
  RowScratch* scratch;
};

// One token's heads against `count` blocks of keys, each as [head_dim][kKeyBlock]. There are
// kBlocksAhead more pointers, and `ranks` has room for a multiple of four blocks.
struct KeyRanking {
  const uint16_t* const* blocks;
  int count, heads, head_dim;
  const float *queries, *weights;
  int32_t* ranks;
};

// A token has `streams` logits to read by, as many to write by, and a square matrix of them.
struct StreamWeighing {
  int tokens, streams, rounds;
  float epsilon;
  const float* logits;
  float* weights;
};

// Results `first` to `end` of some tokens of one sequence. `state` has rows of the highest logits,
// the sums of weights, and the weighted sums. Unless `half` is 0, a result comes from the channel
// `half` further on, which starts each block from what the result's own channel has gathered.
struct Pooling {
  const int32_t *tokens, *positions;
  int count, block, first, end;
  int64_t channels, half, state_width;
  const float *values, *logits;
  float *state, *outputs;
};

// Channels `first` to `end` of some tokens of one sequence. `state` has their last taps - 1 inputs.
struct Convolving {
  const int32_t* tokens;
  int count, taps, first, end;
  int64_t channels, state_width;
  const float *weights, *inputs;
  float *state, *outputs;
};

// Up to kStrip columns of one head's matrix, as [key_dim][kStrip], and some tokens of its sequence.
// The pointers are token 0's. A key is followed by its query, and both are already scaled.
struct DeltaStrip {
  const int32_t* tokens;
  int count, key_dim, columns, heads;
  int64_t key_stride, value_stride, output_stride;
  const float *keys, *values, *decays, *rates;
  float *state, *outputs;
  float* scratch;  // Null if a head has one decay. For one in each row, room for 2 * key_dim.
};

// g * sigmoid(slope * g + cubic * g^3) * (u + offset), with g <= limit and |u| <= limit.
struct Nonlinearity {
  float slope = 1, cubic = 0, limit = __builtin_inff(), offset = 0;
};

// Rounds rotated weights to the cheapest path through one or two trellis planes.
struct Rounding {
  const float* weights;   // [tiles * kTileRows][groups * kGroup]
  const float* feedback;  // Null, or [columns / 16][columns][16]: error at i moves target j.
  const float* levels;    // [plane][column % 2][window], in units of the scale.
  uint8_t* codes[2];      // [tiles][groups][code_bytes] for each plane.
  uint16_t* scales;       // [tiles][groups][kTileRows], bfloat16.
  int32_t tiles;
  int32_t groups;
  int32_t half_bits[2];
  int32_t attempts;   // Scales tried for each group.
  float base_weight;  // How much the first plane's own error counts beside the sum's.
  float spread;       // The first scale tried is max(rms / spread, peak / reach).
  float reach;
  float scale_step;  // Relative distance between the scales tried.
};

// For each row of a rounded matrix, v H w^T for every pair of these vectors: each group of each
// part alone, and last the whole row of weights.
struct Pairing {
  int parts, groups;
  const Format* formats[2];
  const uint8_t* tiles[2];
  const float* weights;  // [tiles * kTileRows][groups * kGroup], rotated.
  const float* moments;  // H, which is symmetric.
  float* products;       // [tiles][parts * groups + 1][the same][kTileRows]
};

struct Kernels {
  // Rotates and rounds `width` inputs, as if padded with zeros to whole groups.
  void (*quantize)(const float* input, int width, Activations* output);
  void (*multiply)(const Product& product);
  void (*multiply_rows)(const GatheredProduct& product);
  // Rearranges a token's inputs. `output` is aligned to 64, with a multiple of kTileRows groups.
  void (*stretch)(const Activations* input, int groups, Activations* output);
  void (*multiply_pair)(const PairProduct& product);
  // Marks the neurons whose expected errors reach the bound, and returns their number. `factors`
  // has three rows of bfloat16, and `energy` is the squared norm of the expert's input.
  int (*mark_neurons)(Nonlinearity function, const float* gate_up, int width,
                      const uint16_t* factors, float energy, float bound, bool* marks);
  // Writes `first` plus the place of each mark, and returns their number.
  int (*list_marked)(const bool* marks, int size, int first, int32_t* indices);
  // The activations of the picked neurons, once pairs of residuals are added. Zeroes their gates.
  void (*refine_activations)(Nonlinearity function, const Picked& picked, const float* residuals,
                             int width, float* gate_up, float* output);
  void (*sum_columns)(const ColumnSum& sum);
  // Decodes one slab of a whole run into kRun * kSlab bytes, from which one token can then sum any.
  void (*unpack_columns)(const ColumnSum& run, void* levels);
  void (*sum_unpacked_columns)(const ColumnSum& sum, const void* levels);
  // Adds up one slab of some outputs times their gains, and undoes the rotation.
  void (*mix_slab)(const Weighing* parts, int count, int slab, int width, float* output);
  // Decodes one row of a tile, undoing the rotation.
  void (*decode_row)(const Format& format, const uint8_t* tile, int row, int width, float* output);
  void (*multiply_floats)(const float* matrix, int rows, int width, const float* input,
                          float* output);
  // The same sums for up to kFloatRows rows and kFloatTokens tokens. Outputs are `stride` apart.
  void (*multiply_float_block)(const float* matrix, int rows, int width, const float* inputs,
                               int tokens, float* outputs, int stride);
  // Returns the norm of the input.
  float (*rms_norm)(const float* input, const float* gains, int width, float epsilon,
                    float* output);
  // The activation of a row that holds gate, then up. Returns the norm of the result, and
  // quantizes it unless `output` is null.
  float (*activate)(Nonlinearity function, const float* gate_up, int width, Activations* output);
  void (*to_halves)(const float* input, int width, uint16_t* output);
  void (*to_bytes)(const float* input, int width, uint16_t* output);
  // Returns the scale. The result's norm is below 2^15, so no dot product of two overflows.
  float (*to_shorts)(const float* input, int width, int16_t* output);
  void (*attend_page)(const PageAttention& attention);
  void (*attend_rows)(const RowAttention& attention);
  void (*merge_attention)(const PartialAttention& part, int width, PartialAttention& whole);
  // A rank is an integer that is ordered as the key's score is.
  void (*rank_keys)(const KeyRanking& job);
  // Lists the places of the `count` highest ranks in ascending order; of equals, the first. It
  // overwrites `ranks` and `scratch`, which have room for `size` rounded up to whole blocks.
  void (*list_highest)(int32_t* ranks, int size, int count, int32_t* scratch, int32_t* list);
  void (*stream_weights)(const StreamWeighing& job);
  void (*pool)(const Pooling& job);
  void (*convolve)(const Convolving& job);
  void (*delta_rule)(const DeltaStrip& job);
  // Reads whole cache lines as fast as it can, to measure the memory. Returns a checksum.
  uint32_t (*read_lines)(const uint8_t* bytes, int64_t count, int prefetch_bytes);
  // `scratch` has 3 * 64 bytes for each column, aligned to 64.
  void (*round_tile)(const Rounding& rounding, int tile, void* scratch);
  void (*quantize_coarsely)(const float* input, int width, Activations* output);
  void (*multiply_coarse)(const Product& product);
  void (*pair_tile)(const Pairing& job, int tile, void* scratch);  // With the same scratch.
};

}  // namespace moejax
