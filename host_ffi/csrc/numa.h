// NUMA nodes. Node n holds the n-th share of every expert's rows, and its threads multiply those.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace moejax {

using Node = std::vector<int>;  // Its CPUs.

// Reads lists such as "0-3,8", one for each node, between colons. Throws if it cannot.
std::vector<Node> parse_nodes(const std::string& lists);

// The nodes on which this process may run, or those of $MOEJAX_NODES. There is at least one.
const std::vector<Node>& numa_nodes();

// Keeps the calling thread, and so the memory it touches first, on a node.
void run_on(const Node& node);

// The first tile of a node's share. Shares are whole blocks of the prefill kernel.
constexpr int64_t first_tile_of(int node, int nodes, int64_t tiles) {
  const int64_t first = ((tiles + 3) / 4 * node + nodes - 1) / nodes * 4;
  return first < tiles ? first : tiles;
}

}  // namespace moejax
