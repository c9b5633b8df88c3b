#include "fetch.h"

#include <cstring>
#include <future>
#include <map>

#include "../check.h"
#include "../mapping.h"

namespace moejax {
namespace {

// The pool is not pinned. Threads fill one half of the staging memory while the other is uploaded.
constexpr uint64_t kHalf = Lane::kStagingBytes / 2, kBytesPerTask = 256 << 10;

struct Fetch {
  std::promise<Status> outcome;
  std::mutex uploading;
  bool abandoned = false, ended = false;
};

struct Pending {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Fetch>> by_buffer;
};

Pending& pending() {
  static auto& instance = *new Pending;
  return instance;
}

void copy_matrices(Lane& lane, Fetch& fetch, std::span<const int32_t> request,
                   std::span<std::byte> buffer, uint64_t size) {
  const auto mapping = find_mapping(request[0]);
  const auto pool = mapping->bytes();
  const int64_t first = request[1];
  const auto matrices = request.subspan(2);
  check(first >= 0 && (first + matrices.size()) * size <= buffer.size() && pool.size() % size == 0,
        "a fetch does not fit its buffer");
  while (lanes_are_held()) std::this_thread::sleep_for(std::chrono::milliseconds(1));

  const std::lock_guard turn(lane.staging_turn);
  lane.transport().finish_uploads();  // A fetch that failed may have left one running.
  for (size_t place = 0, pieces = 0; place < matrices.size(); ++place) {
    if (matrices[place] < 0) continue;
    check(uint64_t(matrices[place]) < pool.size() / size, "an expert's location is out of range");
    for (uint64_t done = 0; done < size; done += kHalf) {
      const uint64_t bytes = std::min(kHalf, size - done);
      const uint8_t* source = pool.data() + matrices[place] * size + done;
      std::byte* half = lane.staging() + pieces++ % 2 * kHalf;
      lane.workspace().pool().run(ceil_div(bytes, kBytesPerTask), [&](uint64_t task, int) {
        const uint64_t start = task * kBytesPerTask;
        std::memcpy(half + start, source + start, std::min(kBytesPerTask, bytes - start));
      });
      lane.transport().finish_uploads();
      const std::lock_guard lock(fetch.uploading);
      if (fetch.abandoned) return;
      lane.transport().upload(&buffer[(first + place) * size + done], half, bytes);
    }
  }
}

}  // namespace

void start_fetch(Lane& lane, std::vector<int32_t> request, std::span<std::byte> buffer,
                 uint64_t matrix_bytes) {
  check(request.size() >= 2 && matrix_bytes > 0, "a fetch's request is too short");
  if (request[0] == 0) return;
  const auto fetch = std::make_shared<Fetch>();
  {
    const std::lock_guard lock(pending().mutex);
    pending().by_buffer[buffer.data()] = fetch;
  }
  const bool empty =
      std::all_of(request.begin() + 2, request.end(), [](int index) { return index < 0; });
  if (empty || lane.stalled_fetches) {
    fetch->ended = true;
    return fetch->outcome.set_value(empty ? kDone : kStalled);
  }
  std::thread([&lane, fetch, request = std::move(request), buffer, matrix_bytes] {
    Status status = kDone;
    try {
      copy_matrices(lane, *fetch, request, buffer, matrix_bytes);
    } catch (const std::exception& error) {
      record_failure(error.what());
      status = kFailed;
    }
    const std::lock_guard lock(fetch->uploading);
    fetch->ended = true;
    lane.stalled_fetches -= fetch->abandoned;
    fetch->outcome.set_value(status);
  }).detach();
}

Status finish_fetch(Lane& lane, const void* buffer, uint64_t nanoseconds) {
  std::shared_ptr<Fetch> fetch;
  {
    const std::lock_guard lock(pending().mutex);
    auto entry = pending().by_buffer.extract(buffer);
    check(!entry.empty(), "no fetch into this buffer was started");
    fetch = std::move(entry.mapped());
  }
  std::future<Status> outcome = fetch->outcome.get_future();
  outcome.wait_for(std::chrono::nanoseconds(nanoseconds));
  const std::lock_guard lock(fetch->uploading);
  fetch->abandoned = !fetch->ended;
  lane.stalled_fetches += fetch->abandoned;
  lane.transport().finish_uploads();
  return fetch->ended ? outcome.get() : kStalled;
}

}  // namespace moejax
