// A query's pages are scored one by one and merged in order, whether one thread does all of them
// or many share them. So the result depends on neither the batch nor the thread count.
// A token's chosen entries count as pages of their own, in the order of its list.
#include "attention.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "check.h"

namespace moejax {
namespace {

// Queries of one sequence and one key-value head, at ascending positions. Query q is head
// q % sharing of token q / sharing, among the heads that share the key-value head.
struct Bundle {
  int kv_head, first_query, count;
  int first_page, end_page;  // That any of them sees.

  int pages() const { return end_page - first_page; }
};

class Attender {
 public:
  Attender(Workspace& workspace, const Attention& job)
      : workspace_(workspace),
        job_(job),
        width_(round_up(job.head_dim, 16)),
        skipped_(job.latent ? job.rotary_dim / 16 * 16 : 0),
        value_width_(width_ - skipped_),
        sharing_(job.heads / job.kv_heads),
        in_rows_(job.latent || job.sparse()),
        counts_(workspace.allocate<int32_t>(job.tokens).data()),
        lists_(workspace.allocate<int32_t>(job.sparse() * int64_t{job.tokens} * job.list_size)
                   .data()) {}

  // Counts what each token sees, closes the gaps in its list, and answers for those that see
  // nothing.
  void count_entries() const {
    std::atomic<bool> unwritten = false;
    workspace_.for_each(job_.tokens, job_.list_size, [&](int64_t token) {
      const int written = job_.written(token),
                size = job_.sequences[token] < 0 ? 0 : job_.list_size;
      int count = job_.sparse() ? 0 : written, highest = -1;
      for (int i = 0; i < size; ++i) {
        const int entry = job_.chosen[token * size + i];
        lists_[token * size + count] = entry;
        count += entry >= 0;
        highest = std::max(highest, entry);
      }
      if (highest >= written) unwritten = true;
      if ((counts_[token] = count) > 0) return;
      const int64_t row = int64_t{job_.heads} * job_.value_dim();
      std::fill_n(job_.outputs + token * row, row, 0.0f);
      std::fill_n(job_.logs + token * job_.heads, job_.heads, kNothing);
    });
    check(!unwritten, "a chosen entry has not been written");
  }

  void write_cache() const {
    workspace_.for_each(job_.kv_heads * job_.tokens, 32 * width_, [&](int index) {
      const int kv_head = index / job_.tokens, token = index % job_.tokens;
      if (!job_.writes(token)) return;
      const int slot = job_.positions[token] % kPage / job_.stride();
      uint16_t* target = page(token, kv_head, job_.positions[token] / kPage);
      float row[kMaxHeadDim];
      uint16_t key[kMaxHeadDim];
      rotate(token, job_.heads + kv_head, 1.0f, row);
      workspace_.kernels.to_halves(row, width_, in_rows_ ? target + slot * width_ : key);
      if (!in_rows_) write_across(key, width_, kKeyBlock, slot, target);
      if (job_.latent) return;
      std::copy_n(head(token, job_.heads + job_.kv_heads + kv_head), job_.head_dim, row);
      workspace_.kernels.to_halves(row, width_, target + (job_.rows + slot) * width_);
    });
  }

  std::span<const Bundle> bundle() const {
    const auto bundles = workspace_.allocate<Bundle>(size_t(job_.tokens) * job_.heads);
    size_t count = 0;
    for (int kv_head = 0; kv_head < job_.kv_heads; ++kv_head) {
      for (int query = 0; query < job_.tokens * sharing_; ++query) {
        const int token = query / sharing_, previous = (query - 1) / sharing_;
        if (counts_[token] == 0) continue;
        if (query == 0 || (job_.sparse() && token != previous) ||
            job_.sequences[token] != job_.sequences[previous] ||
            job_.positions[token] < job_.positions[previous] ||
            bundles[count - 1].count == kMaxQueries) {
          bundles[count++] = {kv_head, query, 0, earliest(token) / kPage, 0};
        }
        ++bundles[count - 1].count;
        bundles[count - 1].end_page = ceil_div(counts_[token], kPage);
      }
    }
    return bundles.first(count);
  }

  // One task for each bundle.
  void attend_whole(std::span<const Bundle> bundles) const {
    const int threads = workspace_.pool().threads();
    const auto parts = allocate_parts(size_t(threads) * 2 * kMaxQueries);
    float* all_queries = workspace_.allocate<float>(size_t(threads) * kMaxQueries * width_).data();
    workspace_.pool().run(bundles.size(), [&](int task, int thread) {
      const Bundle& bundle = bundles[task];
      const Bundle& next = bundles[std::min<size_t>(task + 1, bundles.size() - 1)];
      float* queries = all_queries + thread * kMaxQueries * width_;
      PartialAttention* whole = &parts[thread * 2 * kMaxQueries];
      PartialAttention* part = whole + kMaxQueries;
      load_queries(bundle, queries);
      for (int index = bundle.first_page; index < bundle.end_page; ++index) {
        attend_page(bundle, index, next, queries, index == bundle.first_page ? whole : part);
        if (index > bundle.first_page) merge(bundle, index, part, whole);
      }
      finish(bundle, whole);
    });
  }

  // One task for each page of each bundle, for when bundles are too few to occupy the threads.
  void attend_by_page(std::span<const Bundle> bundles) const {
    const int pages = std::ranges::max(bundles, {}, &Bundle::pages).pages();
    const size_t count = std::ranges::max(bundles, {}, &Bundle::count).count;
    const auto parts = allocate_parts(bundles.size() * pages * count);
    const size_t room = kMaxQueries * width_;
    float* queries = workspace_.allocate<float>(bundles.size() * room).data();
    workspace_.for_each(bundles.size(), count * width_,
                        [&](int i) { load_queries(bundles[i], queries + i * room); });
    workspace_.pool().run(bundles.size() * pages, [&](int task, int) {
      const Bundle& bundle = bundles[task / pages];
      const int index = bundle.first_page + task % pages;
      if (index >= bundle.end_page) return;
      attend_page(bundle, index, bundle, queries + task / pages * room, &parts[task * count]);
    });
    workspace_.for_each(bundles.size(), pages * count * width_, [&](int i) {
      PartialAttention* whole = &parts[i * pages * count];
      for (int n = 1; n < bundles[i].pages(); ++n) {
        merge(bundles[i], bundles[i].first_page + n, whole + n * count, whole);
      }
      finish(bundles[i], whole);
    });
  }

  // What one pass over each bundle's positions reads.
  int64_t bytes_read(std::span<const Bundle> bundles) const {
    int64_t positions = 0;
    for (const Bundle& bundle : bundles) {
      const int last = (bundle.first_query + bundle.count - 1) / sharing_;
      positions += counts_[last] - earliest(bundle.first_query / sharing_);
    }
    return positions * job_.planes() * width_ * sizeof(uint16_t);
  }

 private:
  const float* head(int64_t token, int index) const {
    return job_.qkv +
           (token * (job_.heads + job_.planes() * job_.kv_heads) + index) * job_.head_dim;
  }

  uint16_t* page(int token, int64_t kv_head, int index) const {
    const int64_t number = kv_head * job_.pages + job_.page(token, index);
    return job_.cache + number * job_.planes() * job_.rows * width_;
  }

  const uint16_t* page(const Bundle& bundle, int index) const {
    return page(bundle.first_query / sharing_, bundle.kv_head, index);
  }

  // Where the keys of a page are, and then a few that follow.
  void find_rows(const Bundle& bundle, int index, const uint16_t** rows) const {
    const int64_t token = (bundle.first_query + bundle.count - 1) / sharing_;
    const int shift = std::countr_zero<unsigned>(job_.rows);
    for (int i = 0; i < kPage + kRowsAhead; ++i) {
      const int place = std::min(index * kPage + i, counts_[token] - 1);
      const int entry = job_.sparse() ? lists_[token * job_.list_size + place] : place;
      rows[i] = page(token, bundle.kv_head, entry >> shift) + (entry & (job_.rows - 1)) * width_;
    }
  }

  int earliest(int token) const {
    return job_.sparse() ? 0 : std::max(0, counts_[token] - job_.window);
  }

  Visible visible(const Bundle& bundle, int query, int index) const {
    const int token = (bundle.first_query + query) / sharing_, start = index * kPage;
    return {std::max(0, earliest(token) - start), std::min(kPage, counts_[token] - start)};
  }

  void rotate(int64_t token, int index, float gain, float* output) const {
    const int half = job_.rotary_dim / 2;
    const float* x = head(token, index);
    const float *cosines = job_.rotary + token * job_.rotary_dim, *sines = cosines + half;
    for (int d = 0; d < half; ++d) {
      output[d] = (x[d] * cosines[d] - x[half + d] * sines[d]) * gain;
      output[half + d] = (x[half + d] * cosines[d] + x[d] * sines[d]) * gain;
    }
    for (int d = job_.rotary_dim; d < job_.head_dim; ++d) output[d] = x[d] * gain;
    std::fill(output + job_.head_dim, output + width_, 0.0f);
  }

  std::span<PartialAttention> allocate_parts(size_t count) const {
    const auto parts = workspace_.allocate<PartialAttention>(count);
    float* values = workspace_.allocate<float>(count * value_width_).data();
    for (size_t i = 0; i < count; ++i) parts[i].values = values + i * value_width_;
    return parts;
  }

  void load_queries(const Bundle& bundle, float* queries) const {
    if (in_rows_ && bundle.count % 16)
      std::fill_n(queries + bundle.count / 16 * 16 * width_, 16 * width_, 0.0f);
    for (int i = 0; i < bundle.count; ++i) {
      const int query = bundle.first_query + i;
      float row[kMaxHeadDim];
      rotate(query / sharing_, bundle.kv_head * sharing_ + query % sharing_, job_.scale,
             in_rows_ ? row : queries + i * width_);
      if (!in_rows_) continue;
      for (int d = 0; d < width_; ++d) queries[(i / 16 * width_ + d) * 16 + i % 16] = row[d];
    }
  }

  void attend_page(const Bundle& bundle, int index, const Bundle& next, const float* queries,
                   PartialAttention* results) const {
    Visible seen[kMaxQueries];
    for (int i = 0; i < bundle.count; ++i) {
      seen[i] = visible(bundle, i, index);
      // Later pages merge into the first's result, even if the window has left that page.
      if (index == bundle.first_page && seen[i].first >= seen[i].end) {
        results[i] = {-INFINITY, 0, results[i].values};
        std::fill_n(results[i].values, value_width_, 0.0f);
      }
    }
    const Querying querying{width_, value_width_, queries, seen, results, bundle.count};
    if (in_rows_) {
      const uint16_t* rows[kPage + kRowsAhead];
      find_rows(bundle, index, rows);
      workspace_.kernels.attend_rows({querying, rows, job_.latent ? skipped_ : job_.rows * width_});
    } else {
      const uint16_t* upcoming =
          index + 1 < bundle.end_page ? page(bundle, index + 1) : page(next, next.first_page);
      workspace_.kernels.attend_page({querying, page(bundle, index), upcoming});
    }
  }

  void merge(const Bundle& bundle, int index, const PartialAttention* parts,
             PartialAttention* whole) const {
    for (int i = 0; i < bundle.count; ++i) {
      const Visible seen = visible(bundle, i, index);
      if (seen.first < seen.end)
        workspace_.kernels.merge_attention(parts[i], value_width_, whole[i]);
    }
  }

  void finish(const Bundle& bundle, const PartialAttention* whole) const {
    const int dim = job_.value_dim(), first = job_.head_dim - dim - skipped_;
    for (int i = 0; i < bundle.count; ++i) {
      const int64_t query = bundle.first_query + i;
      const int64_t row =
          query / sharing_ * job_.heads + bundle.kv_head * sharing_ + query % sharing_;
      job_.logs[row] = whole[i].maximum + std::log(whole[i].total);
      const float inverse = 1.0f / whole[i].total;
      for (int d = 0; d < dim; ++d)
        job_.outputs[row * dim + d] = whole[i].values[first + d] * inverse;
    }
  }

  Workspace& workspace_;
  const Attention& job_;
  const int width_;
  const int skipped_, value_width_;  // Of an entry's columns, those before the values and the rest.
  const int sharing_;
  const bool in_rows_;     // Whether keys lie as values do, or else in blocks.
  int32_t* const counts_;  // For each token: where its positions end, or how many it chose.
  int32_t* const lists_;
};

}  // namespace

void attend(Workspace& workspace, const Attention& job) {
  check(job.kv_heads > 0 && job.heads > 0 && job.heads % job.kv_heads == 0,
        "query heads must be a multiple of key-value heads");
  check(job.value_dim() > 0 && job.head_dim <= kMaxHeadDim, "a head is too wide, or empty");
  check(job.rotary_dim <= job.head_dim, "the rotary part is wider than the head");
  check(job.window > 0, "a window must have at least one position");
  check(job.sparse() || job.rows == kPage, "pages with a stride need chosen entries");
  job.check_addresses();
  workspace.stopwatch.begin(job.sparse() ? "attention to chosen entries" : "attention");
  const Attender attender(workspace, job);
  attender.count_entries();
  attender.write_cache();
  const auto bundles = attender.bundle();
  if (bundles.empty()) return;
  workspace.stopwatch.count_bytes(attender.bytes_read(bundles));
  if (int(bundles.size()) >= 4 * workspace.pool().threads()) {
    attender.attend_whole(bundles);
  } else {
    attender.attend_by_page(bundles);
  }
}

}  // namespace moejax
