// The only code that differs between instruction sets. Everything under simd/ is compiled once for
// each set, inside the namespace MOEJAX_ISA, so it must not instantiate library templates that
// the linker could share between sets.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define MOEJAX_INLINE inline __attribute__((always_inline))

namespace moejax::MOEJAX_ISA {

// A register's lanes, and the block of vectors by tokens that prefill keeps in registers.
#if defined(__AVX512VNNI__)
constexpr int kLanes = 16, kBlockVectors = 4, kBlockTokens = 6;
#elif defined(__AVXVNNI__)
constexpr int kLanes = 8, kBlockVectors = 2, kBlockTokens = 6;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kBlockVectors = 2, kBlockTokens = 5;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kLanes = 4, kBlockVectors = 4, kBlockTokens = 5;
#else
constexpr int kLanes = 4, kBlockVectors = 4, kBlockTokens = 2;
#endif

using F32 = float __attribute__((vector_size(kLanes * 4)));
using I32 = int32_t __attribute__((vector_size(kLanes * 4)));
using U32 = uint32_t __attribute__((vector_size(kLanes * 4)));
using U16 = uint16_t __attribute__((vector_size(kLanes * 2)));

// The compiler must compute the value as written. Left alone, it puts off a run of integer
// additions until their terms spill, and merges masks that two users share into two for each.
template <typename Vector>
MOEJAX_INLINE Vector settled(Vector v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm("" : "+w"(v));
#endif
  return v;
}

// No prefetch moves across the point at which this value is computed.
template <typename Vector>
MOEJAX_INLINE void keep_order([[maybe_unused]] Vector& v) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(v));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm volatile("" : "+w"(v));
#endif
}

// A loop of these stays scalar. In vectors, addresses need 64-bit products and arrive late.
template <typename T>
MOEJAX_INLINE const T* settled_address(const T* address) {
  asm("" : "+r"(address));
  return address;
}

// Each lane's entry of a table of 16.
MOEJAX_INLINE F32 look_up(const float* table, I32 index) {
#if defined(__AVX512VNNI__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), _mm512_loadu_ps(table));
#elif defined(__AVX2__)
  const F32 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(index));
  return index > 7 ? F32(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), __m256i(index)))
                   : low;
#else
  return F32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

// Each set defines:
//   fma(a, b, c)           a * b + c
//   widen(p)               kLanes 16-bit integers, zero-extended
//   load_halves, to_halves float16 conversions, for values within its range
//   load_bytes(p)          kLanes signed bytes, widened
//   ShortDot::add          adds two products of signed 16-bit integers to each lane
//   load_table, lookup     a 16-entry table, applied to each byte
//   wide_lookup            if it has one: a 64-entry table, applied to each byte's low six bits
//   Dot<Limit>             adds four products of unsigned bytes up to Limit with signed bytes to
//                          each lane. After kDepth additions, total() must take the partial sum.
//                          kChains independent sums hide the latency of an addition.
//   terms, plus            the two halves of either `add`, if they are separate instructions

#if defined(__AVX512VNNI__)

// The masked forms avoid a false warning about uninitialised values in GCC 12.
MOEJAX_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
MOEJAX_INLINE U32 widen(const uint16_t* p) {
  return U32(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256((const __m256i*)p)));
}
MOEJAX_INLINE F32 load_halves(const uint16_t* p) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)p));
}
MOEJAX_INLINE U16 to_halves(F32 x) {
  return U16(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
MOEJAX_INLINE I32 load_bytes(const void* p) {
  return I32(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128((const __m128i*)p)));
}
struct ShortDot {
  static MOEJAX_INLINE I32 add(I32 sum, I32 a, I32 b) {
    return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
  }
};
MOEJAX_INLINE U32 load_table(const uint8_t* p) {
  return U32(_mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128((const __m128i*)p)));
}
MOEJAX_INLINE U32 lookup(U32 table, U32 index) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}
#if defined(__AVX512VBMI__)
#define MOEJAX_WIDE_LOOKUP
MOEJAX_INLINE U32 wide_lookup(U32 table, U32 index) {
  return U32(_mm512_maskz_permutexvar_epi8(~0ull, __m512i(index), __m512i(table)));
}
#endif
template <int Limit>
struct Dot {
  static constexpr int kDepth = 32, kChains = 4;
  static MOEJAX_INLINE I32 add(I32 sum, U32 levels, I32 inputs) {
    return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(levels), __m512i(inputs)));
  }
  static MOEJAX_INLINE I32 total(I32 sum) { return sum; }
};

#elif defined(__AVX2__)

MOEJAX_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
MOEJAX_INLINE U32 widen(const uint16_t* p) {
  return U32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)));
}
MOEJAX_INLINE F32 load_halves(const uint16_t* p) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p));
}
MOEJAX_INLINE U16 to_halves(F32 x) { return U16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
MOEJAX_INLINE U32 load_table(const uint8_t* p) {
  return U32(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p)));
}
MOEJAX_INLINE U32 lookup(U32 table, U32 index) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}
MOEJAX_INLINE I32 load_bytes(const void* p) {
  return I32(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)));
}
#if defined(__AVXVNNI__)
struct ShortDot {
  static MOEJAX_INLINE I32 add(I32 sum, I32 a, I32 b) {
    return I32(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
  }
};
template <int Limit>
struct Dot {
  static constexpr int kDepth = 32, kChains = 4;
  static MOEJAX_INLINE I32 add(I32 sum, U32 levels, I32 inputs) {
    return I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(levels), __m256i(inputs)));
  }
  static MOEJAX_INLINE I32 total(I32 sum) { return sum; }
};
#else
struct ShortDot {
  static MOEJAX_INLINE I32 terms(I32 a, I32 b) {
    return I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }
  static MOEJAX_INLINE I32 plus(I32 sum, I32 terms) { return sum + terms; }
};
// The byte multiply adds pairs in 16 bits and saturates, so the levels' range decides how many
// pairs may be added there: four for 5-bit levels, one for 7-bit, and half of one for 8-bit.
template <int Limit>
struct Dot {
  static constexpr int kDepth = Limit <= 31 ? 4 : 32, kChains = 1;
  static MOEJAX_INLINE __m256i pairs(U32 levels, I32 inputs) {
    return _mm256_maddubs_epi16(__m256i(levels), __m256i(inputs));
  }
  static MOEJAX_INLINE I32 quads(__m256i x) {
    return I32(_mm256_madd_epi16(x, _mm256_set1_epi16(1)));
  }
  static MOEJAX_INLINE I32 terms(U32 levels, I32 inputs) {
    if constexpr (Limit <= 31) return I32(pairs(levels, inputs));
    if constexpr (Limit <= 127) return quads(pairs(levels, inputs));
    return quads(pairs(levels & 0x00ff00ffu, inputs)) + quads(pairs(levels & 0xff00ff00u, inputs));
  }
  static MOEJAX_INLINE I32 plus(I32 sum, I32 terms) {
    return Limit <= 31 ? I32(_mm256_add_epi16(__m256i(sum), __m256i(terms))) : sum + terms;
  }
  static MOEJAX_INLINE I32 add(I32 sum, U32 levels, I32 inputs) {
    return settled(plus(sum, terms(levels, inputs)));
  }
  static MOEJAX_INLINE I32 total(I32 sum) { return Limit <= 31 ? quads(__m256i(sum)) : sum; }
};
#endif

#elif defined(__ARM_FEATURE_DOTPROD)

MOEJAX_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
MOEJAX_INLINE U32 widen(const uint16_t* p) { return vmovl_u16(vld1_u16(p)); }
MOEJAX_INLINE F32 load_halves(const uint16_t* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
}
MOEJAX_INLINE U16 to_halves(F32 x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
MOEJAX_INLINE I32 load_bytes(const void* p) {
  uint32_t bytes;
  std::memcpy(&bytes, p, sizeof bytes);
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}
struct ShortDot {
  static MOEJAX_INLINE I32 add(I32 sum, I32 a, I32 b) {
    sum = vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b));
    return vmlal_s16(sum, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
  }
};
MOEJAX_INLINE U32 load_table(const uint8_t* p) { return U32(vld1q_u8(p)); }
MOEJAX_INLINE U32 lookup(U32 table, U32 index) {
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
}
// The instruction takes both sides as signed, so a level's top bit, worth -128 to it, goes apart.
template <int Limit>
struct Dot {
  static constexpr int kDepth = 32, kChains = 4;
  static MOEJAX_INLINE I32 dot(I32 sum, U32 levels, I32 inputs) {
    return vdotq_s32(sum, int8x16_t(levels), int8x16_t(inputs));
  }
  static MOEJAX_INLINE I32 add(I32 sum, U32 levels, I32 inputs) {
    if constexpr (Limit <= 127) return dot(sum, levels, inputs);
    return dot(sum, levels & 0x7f7f7f7fu, inputs) - dot(I32{}, levels & 0x80808080u, inputs);
  }
  static MOEJAX_INLINE I32 total(I32 sum) { return sum; }
};

#else

MOEJAX_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
MOEJAX_INLINE U32 widen(const uint16_t* p) { return U32{p[0], p[1], p[2], p[3]}; }
// Multiplying by 2^112 moves the exponent's bias from float16's to float32's.
MOEJAX_INLINE F32 load_halves(const uint16_t* p) {
  const U32 bits = widen(p);
  return F32(((bits & 0x8000u) << 16) | U32(F32((bits & 0x7fffu) << 13) * 0x1p112f));
}
MOEJAX_INLINE U16 to_halves(F32 x) {
  const U32 magnitude = U32(x) & 0x7fffffffu;
  const U32 normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  const U32 subnormal = U32(F32(magnitude) + 0.5f) & 0x7ffu;
  const U32 bits = magnitude < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(bits | ((U32(x) >> 16) & 0x8000u), U16);
}
MOEJAX_INLINE I32 load_bytes(const void* p) {
  const auto* bytes = static_cast<const int8_t*>(p);
  return I32{bytes[0], bytes[1], bytes[2], bytes[3]};
}
struct ShortDot {
  static MOEJAX_INLINE I32 add(I32 sum, I32 a, I32 b) {
    return sum + (I32(U32(a) << 16) >> 16) * (I32(U32(b) << 16) >> 16) + (a >> 16) * (b >> 16);
  }
};
MOEJAX_INLINE U32 load_table(const uint8_t* p) {
  U32 table;
  std::memcpy(&table, p, 16);
  return table;
}
inline __attribute__((noinline)) U32 lookup(U32 table, U32 index) {
  uint8_t entries[16], bytes[16];
  std::memcpy(entries, &table, 16);
  std::memcpy(bytes, &index, 16);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return load_table(bytes);
}
template <int Limit>
struct Dot {
  using I16 = int16_t __attribute__((vector_size(16)));
  static constexpr int kDepth = 32, kChains = 4;
  static MOEJAX_INLINE I32 fold(I16 x) { return ((I32(x) << 16) >> 16) + (I32(x) >> 16); }
  static MOEJAX_INLINE I32 add(I32 sum, U32 levels, I32 inputs) {
    return sum + fold(I16(levels & 0x00ff00ffu) * (I16(U32(inputs) << 8) >> 8)) +
           fold(I16((levels >> 8) & 0x00ff00ffu) * (I16(inputs) >> 8));
  }
  static MOEJAX_INLINE I32 total(I32 sum) { return sum; }
};

#endif

}  // namespace moejax::MOEJAX_ISA
