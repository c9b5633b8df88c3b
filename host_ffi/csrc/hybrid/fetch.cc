#include "fetch.h"

#include <cstring>
#include <future>
#include <map>
#include <utility>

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

// A fetch's words, on their way from the device. Only one too long for a note holds up its caller.
class Request {
 public:
  Request(Lane& lane, Transport::Stream stream, std::span<const int32_t> on_device)
      : note_(on_device.size() <= Note::kWords ? lane.take_note() : nullptr),
        words_(on_device.size()) {
    lane.transport().read(stream, note_ ? note_->words : words_.data(), on_device.data(),
                          on_device.size_bytes());
    note_ ? lane.set_mark(stream, *note_, 1) : lane.transport().drain(stream);
  }

  bool has_arrived() const { return !note_ || note_->mark; }

  // Once they have arrived, nothing reads the places that are about to be filled either.
  std::span<const int32_t> await() {
    while (!has_arrived()) std::this_thread::sleep_for(std::chrono::microseconds(20));
    if (Note* note = std::exchange(note_, nullptr)) {
      std::copy_n(note->words, words_.size(), words_.begin());
      note->taken = 0;
    }
    return words_;
  }

  bool is_empty() {
    return std::ranges::all_of(await().subspan(2), [](int index) { return index < 0; });
  }

 private:
  Note* note_;
  std::vector<int32_t> words_;
};

struct Pending {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Fetch>> by_buffer;
};

Pending& pending() {
  static auto& instance = *new Pending;
  return instance;
}

// Fills `target` with the bytes from `start` on of the matrices laid end to end. A task is at most
// one matrix, so that threads wait together for small ones that are still on disk.
void gather(Lane& lane, std::span<const uint8_t> pool, std::span<const int32_t> matrices,
            uint64_t size, uint64_t start, std::span<std::byte> target) {
  const uint64_t step = std::min(kBytesPerTask, size);
  lane.workspace().pool().run(ceil_div(target.size(), step), [&](uint64_t task, int) {
    const uint64_t end = std::min<uint64_t>((task + 1) * step, target.size());
    for (uint64_t done = task * step; done < end;) {
      const uint64_t place = (start + done) / size, offset = (start + done) % size;
      const uint64_t bytes = std::min(size - offset, end - done);
      std::memcpy(&target[done], &pool[matrices[place] * size + offset], bytes);
      done += bytes;
    }
  });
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

  // Neighbouring places are uploaded together, since a table's rows are far too small alone.
  const std::lock_guard turn(lane.staging_turn);
  lane.transport().finish_uploads();  // A fetch that failed may have left one running.
  for (size_t place = 0, end = 0, pieces = 0; place < matrices.size(); place = end + 1) {
    for (end = place; end < matrices.size() && matrices[end] >= 0; ++end) {
      check(uint64_t(matrices[end]) < pool.size() / size, "a fetched location is out of range");
    }
    for (uint64_t start = place * size; start < end * size; start += kHalf) {
      const std::span half(lane.staging() + pieces++ % 2 * kHalf,
                           std::min(kHalf, end * size - start));
      gather(lane, pool, matrices, size, start, half);
      lane.transport().finish_uploads();
      const std::lock_guard lock(fetch.uploading);
      if (fetch.abandoned) return;
      lane.transport().upload(&buffer[first * size + start], half.data(), half.size());
    }
  }
}

}  // namespace

void start_fetch(Lane& lane, Transport::Stream stream, std::span<const int32_t> on_device,
                 std::span<std::byte> buffer, uint64_t matrix_bytes) {
  check(on_device.size() >= 2 && matrix_bytes > 0, "a fetch's request is too short");
  Request request(lane, stream, on_device);
  const bool known = request.has_arrived(), stalled = lane.stalled_fetches;
  if (known && request.await()[0] == 0) return;
  const auto fetch = std::make_shared<Fetch>();
  {
    const std::lock_guard lock(pending().mutex);
    pending().by_buffer[buffer.data()] = fetch;
  }
  const bool quick = known && (stalled || request.is_empty());
  auto run = [&lane, fetch, request = std::move(request), buffer, matrix_bytes, stalled]() mutable {
    Status status = request.await()[0] == 0 ? kFailed : kDone;
    try {
      if (status == kDone && !request.is_empty()) {
        if (stalled) status = kStalled;
        if (!stalled) copy_matrices(lane, *fetch, request.await(), buffer, matrix_bytes);
      }
    } catch (const std::exception& error) {
      record_failure(error.what());
      status = kFailed;
    }
    const std::lock_guard lock(fetch->uploading);
    fetch->ended = true;
    lane.stalled_fetches -= fetch->abandoned;
    fetch->outcome.set_value(status);
  };
  quick ? run() : std::thread(std::move(run)).detach();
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
