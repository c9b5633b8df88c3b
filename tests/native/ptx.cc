#include "ptx.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <thread>

namespace ptx {
namespace {

using Words = std::vector<std::string>;
constexpr int kTimer = 5, kRegisters = 32;

constexpr std::pair<const char*, Operation> kOperations[] = {
    {"ret", kReturn},
    {"bra", kBranch},
    {"ld.param.", kParameter},
    {"ld.", kLoad},
    {"st.", kStore},
    {"atom.acq_rel.gpu.global.exch.b32", kExchange},
    {"mov.u", kMove},
    {"cvt.u64.u32", kMove},
    {"add.u", kAdd},
    {"sub.u", kSubtract},
    {"mad.lo.u", kMultiplyAdd},
    {"mad.wide.u32", kMultiplyAdd},
    {"setp.eq.u", kEqual},
    {"setp.ne.u", kUnequal},
    {"setp.lt.u", kLess},
    {"setp.ge.u", kNotLess},
    {"selp.u", kSelect},
    {"or.pred", kOr}};

// One kernel's text, while it is read.
struct Source {
  Kernel kernel;
  std::vector<Words> statements;
  std::map<std::string, uint64_t> symbols;  // Each parameter's offset and each label's index.
  Words registers{"", "%tid.x", "%ntid.x", "%ctaid.x", "%ctaid.y", "%globaltimer"};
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
    const std::string& name = words[guarded];
    const auto has = [&](const char* part) { return name.find(part) != name.npos; };
    const auto known =
        std::ranges::find_if(kOperations, [&](auto& each) { return name.starts_with(each.first); });
    const bool wide = has(".u64") || has(".wide");
    if (known == std::end(kOperations) || (wide && has(".global"))) {
      throw std::runtime_error("the interpreter lacks " + name);
    }
    // Only what the text asks for orders memory, so the thread sanitizer judges the text.
    const auto order = has(".acq_rel")   ? std::memory_order_acq_rel
                       : has(".acquire") ? std::memory_order_acquire
                       : has(".release") ? std::memory_order_release
                                         : std::memory_order_relaxed;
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

void run(const Kernel& kernel, const std::vector<uint8_t>& parameters, Thread thread,
         const Memory& memory) {
  uint64_t registers[kRegisters] = {0, thread.index, thread.count, thread.block_x, thread.block_y};
  const auto value = [&](Operand operand) -> uint64_t {
    if (operand.index != kTimer) return registers[operand.index] + operand.constant;
    std::this_thread::yield();
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  for (size_t next = 0;;) {
    const Instruction& step = kernel.code.at(next++);
    if (bool(value(step.guard)) != step.runs_if) continue;
    const auto at = [&](int index) { return value(step.operands.at(index)); };
    const auto word = [&](int index, bool write) {
      return std::atomic_ref(memory(at(index), write));
    };
    uint64_t result = 0;
    switch (step.operation) {
      case kReturn:
        return;
      case kBranch:
        next = at(0);
        continue;
      case kStore:
        word(0, true).store(at(1), step.order);
        continue;
      case kParameter:
        std::memcpy(&result, &parameters.at(at(1)), step.wide ? 8 : 4);
        break;
      case kLoad:
        result = word(1, false).load(step.order);
        break;
      case kExchange:
        result = word(1, true).exchange(at(2), step.order);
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
      case kOr:
        result = at(1) | at(2);
        break;
    }
    registers[step.operands[0].index] = step.wide ? result : uint32_t(result);
  }
}

}  // namespace ptx
