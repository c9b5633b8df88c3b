#include "numa.h"

#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "check.h"

namespace moejax {
namespace {

constexpr int kMaxCpus = 1024;

std::vector<int> parse_list(const std::string& list) {
  std::vector<int> members;
  std::istringstream ranges(list);
  for (std::string range; std::getline(ranges, range, ',');) {
    int first = -1, last = -1;
    if (std::sscanf(range.c_str(), "%6d-%6d", &first, &last) == 1) last = first;
    check(first >= 0 && first <= last, "MOEJAX_NODES must list CPUs, as in 0-15:16-31");
    for (int member = first; member <= last && member < kMaxCpus; ++member) {
      members.push_back(member);
    }
  }
  return members;
}

std::vector<Node> detect() {
  std::vector<Node> nodes;
#if defined(__linux__)
  if (const char* lists = std::getenv("MOEJAX_NODES"); lists && *lists) return parse_nodes(lists);
  const auto read_list = [](const std::string& name) {
    std::string list;
    std::ifstream("/sys/devices/system/node/" + name) >> list;
    return parse_list(list);
  };
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    for (int index : read_list("has_cpu")) {
      Node node = read_list("node" + std::to_string(index) + "/cpulist");
      std::erase_if(node, [&](int cpu) { return !CPU_ISSET(cpu, &allowed); });
      if (!node.empty()) nodes.push_back(node);
    }
  }
#endif
  if (nodes.empty()) nodes.emplace_back();
  return nodes;
}

}  // namespace

std::vector<Node> parse_nodes(const std::string& lists) {
  std::vector<Node> nodes;
  std::istringstream stream(lists);
  for (std::string list; std::getline(stream, list, ':');) {
    nodes.push_back(parse_list(list));
    check(!nodes.back().empty(), "MOEJAX_NODES has a node without CPUs");
  }
  return nodes;
}

const std::vector<Node>& numa_nodes() {
  static const auto& nodes = *new std::vector(detect());
  return nodes;
}

void run_on([[maybe_unused]] const Node& node) {
#if defined(__linux__)
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int cpu : node) CPU_SET(cpu, &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);  // If the system refuses, only locality is lost.
#endif
}

}  // namespace moejax
