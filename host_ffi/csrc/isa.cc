#include "isa.h"

#include <stdexcept>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace moejax {

#define MOEJAX_DECLARE(isa)      \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
MOEJAX_DECLARE(portable)
MOEJAX_DECLARE(avx2)
MOEJAX_DECLARE(avx_vnni)
MOEJAX_DECLARE(avx512_vnni)
MOEJAX_DECLARE(avx512_vbmi)
MOEJAX_DECLARE(neon_dotprod)

static std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C.
  [[maybe_unused]] const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
#if defined(MOEJAX_HAS_AVX512_VBMI)
  if (has_avx512 && __builtin_cpu_supports("avx512vbmi")) {
    sets.push_back({"avx512_vbmi", &avx512_vbmi::kKernels});
  }
#endif
#if defined(MOEJAX_HAS_AVX512_VNNI)
  if (has_avx512) sets.push_back({"avx512_vnni", &avx512_vnni::kKernels});
#endif
#if defined(MOEJAX_HAS_AVX_VNNI)
  unsigned features, unused;
  if (has_avx2 && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & 16) {
    sets.push_back({"avx_vnni", &avx_vnni::kKernels});
  }
#endif
#if defined(MOEJAX_HAS_AVX2)
  if (has_avx2) sets.push_back({"avx2", &avx2::kKernels});
#endif
#if defined(MOEJAX_HAS_NEON_DOTPROD) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    sets.push_back({"neon_dotprod", &neon_dotprod::kKernels});
#elif defined(MOEJAX_HAS_NEON_DOTPROD) && defined(__APPLE__)
  sets.push_back({"neon_dotprod", &neon_dotprod::kKernels});
#endif
  sets.push_back({"portable", &portable::kKernels});
  return sets;
}

std::span<const InstructionSet> instruction_sets() {
  static const auto& sets = *new std::vector(detect());
  return sets;
}

const Kernels& kernels_for(std::string_view name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (name == set.name) return *set.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + std::string(name));
}

}  // namespace moejax
