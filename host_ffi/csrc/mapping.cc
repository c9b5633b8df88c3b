#include "mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <system_error>

#include "check.h"

namespace moejax {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int32_t, std::shared_ptr<const Mapping>> open;
  int32_t last_handle = 0;
};

Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

thread_local bool on_demand = false;

void check_call(bool succeeded, const char* path) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), path);
}

}  // namespace

struct Mapping::File {
  explicit File(const char* path) : path(path), descriptor(::open(path, O_RDONLY | O_CLOEXEC)) {
    check_call(descriptor >= 0, path);
  }
  ~File() { ::close(descriptor); }

  // Leaves nothing in the page cache, so that a resident copy never doubles the pool.
  void move(int64_t start, int64_t end, uint8_t* memory) const {
    for (int64_t offset = start; offset < end;) {
      const ssize_t count = pread(descriptor, memory + offset, end - offset, offset);
      check_call(count >= 0, path.c_str());
      check(count > 0, "the experts' file shrank while it was read");
      offset += count;
    }
    uncache(start, end);
  }

  // The page cache keeps what any process has mapped.
  void uncache([[maybe_unused]] int64_t start, [[maybe_unused]] int64_t end) const {
#if defined(POSIX_FADV_DONTNEED)
    if (end > start) posix_fadvise(descriptor, start, end - start, POSIX_FADV_DONTNEED);
#endif
  }

  const std::string path;
  const int descriptor;
};

void Mapping::Unmap::operator()(uint8_t* data) const { munmap(data, size); }

Mapping::Mapping(const char* path, int64_t tiles, int64_t tile_bytes, std::span<const Node> nodes,
                 int64_t room)
    : matrix_bytes_(tiles * tile_bytes) {
  const auto file = std::make_shared<const File>(path);
  const int64_t size = lseek(file->descriptor, 0, SEEK_END);
  check(tiles > 0 && tile_bytes > 0 && size > 0 && size % (tiles * tile_bytes) == 0,
        "the experts' file does not hold whole matrices");
  const bool fits = size <= room, resident = fits && nodes.size() > 1;
  void* data = resident ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)
                        : mmap(nullptr, size, PROT_READ, MAP_SHARED, file->descriptor, 0);
  check_call(data != MAP_FAILED, path);
  data_ = {static_cast<uint8_t*>(data), Unmap{size_t(size)}};
  // Such small ones are a table's rows, whose neighbours are not worth reading.
  const bool scattered = !fits && matrix_bytes_ < sysconf(_SC_PAGESIZE);
  if (scattered) madvise(data, size, MADV_RANDOM);
#if defined(MADV_HUGEPAGE)
  // A huge page would straddle the nodes' shares.
  madvise(data, size, resident || scattered ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#endif
  if (!fits) paged_ = file;
  if (!resident) {
    // The first touch of a page is slow, so take it here rather than while generating.
    for (int64_t offset = 0; fits && offset < size; offset += 4096) {
      static_cast<void>(*static_cast<const volatile uint8_t*>(&data_[offset]));
    }
    return;
  }
  const auto load_share = [&](int node) {
    run_on(nodes[node]);
    const int64_t start = first_tile_of(node, nodes.size(), tiles) * tile_bytes;
    const int64_t end = first_tile_of(node + 1, nodes.size(), tiles) * tile_bytes;
    for (int64_t matrix = 0; matrix < size; matrix += tiles * tile_bytes) {
      file->move(matrix + start, matrix + end, data_.get());
    }
  };
  std::vector<std::future<void>> loads;
  for (size_t node = 0; node < nodes.size(); ++node) {
    loads.push_back(std::async(std::launch::async, load_share, node));
  }
  for (auto& load : loads) load.get();
}

void Mapping::request(int64_t index) const {
  const int64_t page = sysconf(_SC_PAGESIZE), start = index * matrix_bytes_ / page * page;
  madvise(data_.get() + start, (index + 1) * matrix_bytes_ - start, MADV_WILLNEED);
}

void Mapping::release(int64_t first, int64_t count) const {
  check(first >= 0 && count >= 0 && count <= int64_t(bytes().size()) / matrix_bytes_ - first,
        "an expert's location is out of range");
  // A page that is shared with a neighbour stays.
  const int64_t page = sysconf(_SC_PAGESIZE), start = ceil_div(first * matrix_bytes_, page) * page;
  const int64_t end = (first + count) * matrix_bytes_ / page * page;
  if (!paged_ || end <= start) return;
#if defined(MADV_COLD)
  // This splits the huge pages at both ends, which the page cache would otherwise keep whole.
  madvise(data_.get() + start, end - start, MADV_COLD);
#endif
  madvise(data_.get() + start, end - start, MADV_DONTNEED);
  paged_->uncache(start, end);
}

int32_t open_mapping(const char* path, int64_t tiles, int64_t tile_bytes) {
  int64_t room = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE) / 5 * 4;
  {
    const std::lock_guard lock(registry().mutex);
    for (const auto& [handle, other] : registry().open) {
      if (!other->is_paged()) room -= other->bytes().size();
    }
  }
  if (on_demand) room = 0;
  auto mapping = std::make_shared<const Mapping>(path, tiles, tile_bytes, numa_nodes(), room);
  const std::lock_guard lock(registry().mutex);
  registry().open[++registry().last_handle] = std::move(mapping);
  return registry().last_handle;
}

void close_mapping(int32_t handle) {
  const std::lock_guard lock(registry().mutex);
  registry().open.erase(handle);
}

std::shared_ptr<const Mapping> find_mapping(int32_t handle) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().open.find(handle);
  check(found != registry().open.end(), "the experts' file is closed: keep the model alive");
  return found->second;
}

MappedFinishing::MappedFinishing(Source low, Source refinement, Source high, bool by_neuron,
                                 Nonlinearity activation)
    : low_(low.description, low.handle), activation_(activation) {
  if (by_neuron) {
    records_mapping_ = find_mapping(refinement.handle);
    records_.emplace(refinement.description, high.description, records_mapping_->bytes());
    return;
  }
  if (refinement.handle) refinement_.emplace(refinement.description, refinement.handle);
  if (high.handle) high_.emplace(high.description, high.handle);
}

FinishingWeights MappedFinishing::weights() const {
  return {low_.stack, refinement_ ? &refinement_->stack : nullptr, high_ ? &high_->stack : nullptr,
          activation_, records_ ? &*records_ : nullptr};
}

void zero_lazily(std::span<uint8_t> bytes) {
#ifdef __linux__
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t head = std::min(-reinterpret_cast<uintptr_t>(bytes.data()) % page, bytes.size());
  const size_t whole = (bytes.size() - head) / page * page;
  if (madvise(bytes.data() + head, whole, MADV_DONTNEED) == 0) {
    std::ranges::fill(bytes.first(head), 0);
    bytes = bytes.subspan(head + whole);
  }
#endif
  std::ranges::fill(bytes, 0);
}

}  // namespace moejax

// While this is set, files that this thread opens are only mapped: nothing is read ahead or copied.
extern "C" __attribute__((visibility("default"))) void moejax_map_on_demand(int on) {
  moejax::on_demand = on;
}
