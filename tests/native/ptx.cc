#include "ptx.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <span>
#include <sstream>
#include <stdexcept>
#include <thread>

namespace ptx {
namespace {

using Words = std::vector<std::string>;
constexpr int kTimer = 4, kRegisters = 48;

constexpr std::pair<const char*, Operation> kOperations[] = {{"ret", kReturn},
                                                             {"bra", kBranch},
                                                             {"ld.param.", kParameter},
                                                             {"ld.", kLoad},
                                                             {"st.", kStore},
                                                             {"atom.global.exch.b32", kExchange},
                                                             {"atom.global.add.u32", kFetchAdd},
                                                             {"barrier.sync", kBarrier},
                                                             {"barrier.red.or.pred", kBarrierAny},
                                                             {"mov.u", kMove},
                                                             {"cvt.u64.u32", kMove},
                                                             {"add.u", kAdd},
                                                             {"sub.u", kSubtract},
                                                             {"mul.lo.u32", kMultiply},
                                                             {"div.u32", kDivide},
                                                             {"mad.lo.u", kMultiplyAdd},
                                                             {"mad.wide.u32", kMultiplyAdd},
                                                             {"setp.eq.u", kEqual},
                                                             {"setp.ne.u", kUnequal},
                                                             {"setp.lt.u", kLess},
                                                             {"setp.ge.u", kNotLess},
                                                             {"selp.u", kSelect},
                                                             {"and.pred", kAnd},
                                                             {"or.pred", kOr}};

constexpr std::pair<const char*, std::memory_order> kOrders[] = {
    {".relaxed.", std::memory_order_relaxed},
    {".acquire.", std::memory_order_acquire},
    {".release.", std::memory_order_release},
    {".acq_rel.", std::memory_order_acq_rel}};

// One kernel's text, while it is read.
struct Source {
  Kernel kernel;
  std::vector<Words> statements;
  std::map<std::string, uint64_t> symbols;  // Each parameter's offset and each label's index.
  Words registers{"", "%tid.x", "%ctaid.x", "%nctaid.x", "%globaltimer"};
  size_t parameters_end = 0;

  void add_parameter(const Words& words) {
    const size_t bracket = words.back().find('[');
    const bool array = bracket != std::string::npos;
    const size_t size = array                ? std::stoi(words.back().substr(bracket + 1))
                        : words[1] == ".u64" ? 8
                                             : 4;
    const size_t alignment = array ? std::stoi(words[2]) : size;
    const size_t offset = (parameters_end + alignment - 1) / alignment * alignment;
    kernel.parameter_offsets.push_back(symbols[words.back().substr(0, bracket)] = offset);
    kernel.parameter_sizes.push_back(size);
    parameters_end = offset + size;
  }

  Operand operand(std::string text) const {
    std::erase_if(text, [](char c) { return std::strchr("[]@!", c); });
    Operand result;
    std::istringstream terms(text);
    for (std::string term; std::getline(terms, term, '+');) {
      if (const auto found = std::ranges::find(registers, term); found != registers.end()) {
        result.index = found - registers.begin();
      } else {
        result.constant += std::isdigit(term[0]) ? std::stoull(term, nullptr, 0) : symbols.at(term);
      }
    }
    return result;
  }

  Instruction instruction(const Words& words) const {
    const bool guarded = words[0][0] == '@';
    std::string name = words[guarded];
    // Only what the text asks for orders memory, so the thread sanitizer judges the text.
    std::optional<std::memory_order> order;
    for (const auto& [word, meaning] : kOrders) {
      if (const size_t at = name.find(word); at != name.npos) {
        order = meaning;
        name.erase(at, std::strlen(word) + std::strlen("gpu"));  // Or "sys".
      }
    }
    const auto has = [&](const char* part) { return name.find(part) != name.npos; };
    const auto known =
        std::ranges::find_if(kOperations, [&](auto& each) { return name.starts_with(each.first); });
    const bool wide = has(".u64") || has(".wide");
    if (known == std::end(kOperations) || (wide && has(".global"))) {
      throw std::runtime_error("the interpreter lacks " + name);
    }
    Instruction result{known->second,
                       wide,
                       order,
                       operand(guarded ? words[0] : "1"),
                       !words[0].starts_with("@!"),
                       {}};
    for (size_t i = guarded + 1; i < words.size(); ++i)
      result.operands.push_back(operand(words[i]));
    return result;
  }
};

struct Thread {
  uint64_t registers[kRegisters];
  size_t next = 0;
};

// Returns the barrier that the thread has reached, or null at its end.
const Instruction* advance(const Kernel& kernel, const std::vector<uint8_t>& parameters,
                           Thread& thread, const Memory& memory) {
  auto& [registers, next] = thread;
  const auto value = [&](Operand operand) -> uint64_t {
    if (operand.index != kTimer) return thread.registers[operand.index] + operand.constant;
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  for (;;) {
    const Instruction& step = kernel.code.at(next++);
    if (bool(value(step.guard)) != step.runs_if) continue;
    const auto at = [&](int index) { return value(step.operands.at(index)); };
    const auto word = [&](int index, bool write) {
      return std::atomic_ref(memory(at(index), write));
    };
    uint64_t result = 0;
    switch (step.operation) {
      case kReturn:
        return nullptr;
      case kBarrier:
      case kBarrierAny:
        return &step;
      case kBranch:
        next = at(0);
        continue;
      case kStore:
        if (step.order) {
          word(0, true).store(at(1), *step.order);
        } else {
          memory(at(0), true) = at(1);
        }
        continue;
      case kParameter:
        std::memcpy(&result, &parameters.at(at(1)), step.wide ? 8 : 4);
        break;
      case kLoad:
        if (step.order == std::memory_order_acquire) std::this_thread::yield();  // It may poll.
        result = step.order ? word(1, false).load(*step.order) : memory(at(1), false);
        break;
      case kExchange:
        result = word(1, true).exchange(at(2), step.order.value());
        break;
      case kFetchAdd:
        result = word(1, true).fetch_add(at(2), step.order.value());
        break;
      case kMove:
        result = at(1);
        break;
      case kAdd:
        result = at(1) + at(2);
        break;
      case kSubtract:
        result = at(1) - at(2);
        break;
      case kMultiply:
        result = at(1) * at(2);
        break;
      case kDivide:
        result = at(1) / at(2);
        break;
      case kMultiplyAdd:
        result = at(1) * at(2) + at(3);
        break;
      case kEqual:
        result = at(1) == at(2);
        break;
      case kUnequal:
        result = at(1) != at(2);
        break;
      case kLess:
        result = at(1) < at(2);
        break;
      case kNotLess:
        result = at(1) >= at(2);
        break;
      case kSelect:
        result = at(3) ? at(1) : at(2);
        break;
      case kAnd:
        result = at(1) & at(2);
        break;
      case kOr:
        result = at(1) | at(2);
        break;
    }
    registers[step.operands[0].index] = step.wide ? result : uint32_t(result);
  }
}

}  // namespace

std::map<std::string, Kernel> parse(const std::string& module) {
  std::map<std::string, Source> sources;
  Source* source = nullptr;
  std::istringstream lines(module);
  for (std::string line; std::getline(lines, line);) {
    line = line.substr(0, line.find("//"));
    for (char& c : line) c = std::strchr(",;(){}", c) ? ' ' : c;
    Words words;
    std::istringstream stream(line);
    for (std::string word; stream >> word;) words.push_back(word);
    if (words.empty()) continue;
    if (words[0] == ".visible") source = &sources[words[2]];
    if (words[0] == ".reg") {
      source->registers.insert(source->registers.end(), words.begin() + 2, words.end());
    } else if (words[0].back() == ':') {
      source->symbols[words[0].substr(0, words[0].size() - 1)] = source->statements.size();
    } else if (words[0][0] != '.') {
      source->statements.push_back(words);
    }
    for (auto start = std::ranges::find(words, ".param"); start != words.end();) {
      const auto end = std::find(start + 1, words.end(), ".param");
      source->add_parameter({start, end});
      start = end;
    }
  }
  std::map<std::string, Kernel> kernels;
  for (auto& [name, each] : sources) {
    if (each.registers.size() > kRegisters) throw std::runtime_error("too many registers");
    for (const Words& words : each.statements) each.kernel.code.push_back(each.instruction(words));
    kernels[name] = each.kernel;
  }
  return kernels;
}

void run(const Kernel& kernel, const std::vector<uint8_t>& parameters, Block block,
         const Memory& memory) {
  std::vector<Thread> threads;
  for (uint32_t index = 0; index < block.threads; ++index) {
    threads.push_back({{0, index, block.index, block.count}});
  }
  if (block.index % 2) std::ranges::reverse(threads);  // A missing barrier shows in one order.
  for (;;) {
    const Instruction* barrier = advance(kernel, parameters, threads[0], memory);
    for (Thread& thread : std::span(threads).subspan(1)) {
      if (advance(kernel, parameters, thread, memory) != barrier) {
        throw std::runtime_error("a block's threads did not all reach one barrier");
      }
    }
    if (!barrier) return;
    if (barrier->operation != kBarrierAny) continue;
    const int result = barrier->operands.at(0).index, vote = barrier->operands.at(2).index;
    const bool any = std::ranges::any_of(threads, [&](auto& each) { return each.registers[vote]; });
    for (Thread& thread : threads) thread.registers[result] = any;
  }
}

}  // namespace ptx
