// Interprets the part of PTX that the transport's kernels use, so that tests run their real text.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace ptx {

enum Operation {
  kReturn,
  kBranch,
  kParameter,
  kLoad,
  kStore,
  kExchange,
  kFetchAdd,
  kBarrier,
  kBarrierAny,
  kMove,
  kAdd,
  kSubtract,
  kMultiply,
  kMultiplyAdd,
  kDivide,
  kEqual,
  kUnequal,
  kLess,
  kNotLess,
  kSelect,
  kAnd,
  kOr
};

// A register's value plus a constant. Register 0 is always zero.
struct Operand {
  int index = 0;
  uint64_t constant = 0;
};

struct Instruction {
  Operation operation;
  bool wide;
  std::optional<std::memory_order> order;  // None for an access that is not atomic.
  Operand guard;
  bool runs_if;
  std::vector<Operand> operands;
};

struct Kernel {
  std::vector<size_t> parameter_sizes, parameter_offsets;
  std::vector<Instruction> code;
};

// Throws at an instruction that it does not know.
std::map<std::string, Kernel> parse(const std::string& module);

// Gives the word at a global address, which is about to be read or written.
using Memory = std::function<uint32_t&(uint64_t address, bool write)>;

struct Block {
  uint32_t index, count, threads;
};

// A block's threads take turns, each running until it reaches a barrier.
void run(const Kernel& kernel, const std::vector<uint8_t>& parameters, Block block,
         const Memory& memory);

}  // namespace ptx
