// Threads share out the keys, and one of them then finds a token's best. Each score is one sum in
// one order, so the result depends on neither the batch nor the thread count.
#include "indexer.h"

#include <numeric>

#include "check.h"

namespace moejax {
namespace {

constexpr int kTaskKeys = 256;        // They stay in a core's cache for all tokens of a group.
constexpr int kLeastGroup = 8;        // Tokens that are scored before any is ranked,
constexpr int kGroupRanks = 1 << 18;  // or as many as have this number of scores.

class Indexer {
 public:
  Indexer(Workspace& workspace, const Indexing& job)
      : workspace_(workspace),
        job_(job),
        width_(round_up(job.head_dim, 16)),
        block_size_(std::min(kKeyBlock, job.rows)) {}

  void write_keys() const {
    workspace_.for_each(job_.tokens, 16 * width_, [&](int64_t token) {
      if (!job_.writes(token)) return;
      float row[kMaxHeadDim] = {};
      uint16_t key[kMaxHeadDim];
      std::copy_n(job_.keys + token * job_.head_dim, job_.head_dim, row);
      workspace_.kernels.to_halves(row, width_, key);
      const int entry = job_.written(token) - 1;
      const int lane = entry % block_size_;
      write_across(key, width_, block_size_, lane,
                   page_of(token, entry) + (entry % job_.rows - lane) * width_);
    });
  }

  // Lists every entry for the tokens that have room for all, and returns the other tokens.
  std::span<const int32_t> list_all() const {
    workspace_.for_each(job_.tokens, job_.count, [&](int64_t token) {
      const int written = job_.written(token);
      if (written > job_.count) return;
      int32_t* list = job_.chosen + token * job_.count;
      std::iota(list, list + written, 0);
      std::fill(list + written, list + job_.count, -1);
    });
    const auto others = workspace_.allocate<int32_t>(job_.tokens);
    size_t count = 0;
    for (int token = 0; token < job_.tokens; ++token) {
      if (job_.written(token) > job_.count) others[count++] = token;
    }
    return others.first(count);
  }

  void list_best(std::span<const int32_t> tokens) const {
    const int threads = workspace_.pool().threads();
    const int64_t room = round_up(most_written(tokens), kTaskKeys);
    const size_t most =
        std::min<size_t>(tokens.size(), std::max<int64_t>(kLeastGroup, kGroupRanks / room));
    int32_t* ranks = workspace_.allocate<int32_t>(most * room).data();
    int32_t* scratch = workspace_.allocate<int32_t>(most * room).data();
    const int64_t widened = block_size_ < kKeyBlock ? kTaskKeys * width_ : 0;
    uint16_t* blocks = workspace_.allocate<uint16_t>(threads * widened).data();
    for (size_t first = 0; first < tokens.size(); first += most) {
      const auto group = tokens.subspan(first, std::min(most, tokens.size() - first));
      const int pieces = ceil_div(most_written(group), kTaskKeys);
      workspace_.stopwatch.begin("indexer's scores");
      for (size_t i = 0; i < group.size(); ++i) {
        if (i > 0 && job_.sequences[group[i]] == job_.sequences[group[i - 1]]) continue;
        workspace_.stopwatch.count_bytes(sizeof(uint16_t) * width_ * job_.written(group[i]));
      }
      workspace_.pool().run(pieces * group.size(), [&](int task, int thread) {
        const int i = task % group.size(), start = task / group.size() * kTaskKeys;
        score(group[i], start, blocks + thread * widened, ranks + i * room + start);
      });
      workspace_.stopwatch.begin("indexer's choice");
      workspace_.pool().run(group.size(), [&](int i, int) {
        workspace_.kernels.list_highest(ranks + i * room, job_.written(group[i]), job_.count,
                                        scratch + i * room,
                                        job_.chosen + int64_t{group[i]} * job_.count);
      });
    }
  }

 private:
  uint16_t* page_of(int token, int entry) const {
    return job_.cache + job_.page(token, entry / job_.rows) * job_.rows * width_;
  }

  int most_written(std::span<const int32_t> tokens) const {
    return job_.written(
        std::ranges::max(tokens, {}, [&](int token) { return job_.written(token); }));
  }

  void score(int64_t token, int start, uint16_t* widened, int32_t* ranks) const {
    const int written = job_.written(token), size = std::min(kTaskKeys, written - start);
    if (size <= 0) return;
    const auto block_of = [&](int entry) {
      entry = std::min(entry, written - 1) / block_size_ * block_size_;
      return page_of(token, entry) + entry % job_.rows * width_;
    };
    const int count = ceil_div(size, kKeyBlock);
    const uint16_t* blocks[kTaskKeys / kKeyBlock + kBlocksAhead];
    for (int i = 0; i < count + kBlocksAhead; ++i) blocks[i] = block_of(start + i * kKeyBlock);
    // Pages that are smaller than a block are joined.
    for (int i = 0; block_size_ < kKeyBlock && i < count + kBlocksAhead; ++i) {
      uint16_t* whole = widened + std::min(i, count - 1) * kKeyBlock * width_;
      blocks[i] = whole;
      for (int lane = 0; i < count && lane < kKeyBlock; lane += block_size_) {
        const uint16_t* part = block_of(start + i * kKeyBlock + lane);
        for (int d = 0; d < width_; ++d) {
          std::copy_n(part + d * block_size_, block_size_, whole + d * kKeyBlock + lane);
        }
      }
    }
    workspace_.kernels.rank_keys({blocks, count, job_.heads, job_.head_dim,
                                  job_.queries + token * job_.heads * job_.head_dim,
                                  job_.weights + token * job_.heads, ranks});
  }

  Workspace& workspace_;
  const Indexing& job_;
  const int width_, block_size_;
};

}  // namespace

void choose(Workspace& workspace, const Indexing& job) {
  check(job.head_dim > 0 && job.head_dim <= kMaxHeadDim, "a head is too wide, or empty");
  check(job.heads > 0 && job.count > 0, "an indexer must have heads, and choose some entries");
  job.check_addresses();
  workspace.stopwatch.begin("indexer's choice");
  const Indexer indexer(workspace, job);
  indexer.write_keys();
  if (const auto others = indexer.list_all(); !others.empty()) indexer.list_best(others);
}

}  // namespace moejax
