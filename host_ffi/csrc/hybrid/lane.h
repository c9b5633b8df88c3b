// One device's own host threads, and the mailboxes through which its programs reach them.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>

#include "../workspace.h"
#include "transport.h"

namespace moejax {

// What tells one lane from another.
struct LaneName {
  bool cuda;
  int device;
  std::string isa;
  int threads;

  auto operator<=>(const LaneName&) const = default;
};

// Words that a stream leaves for the host, and a mark that it sets after them.
struct Note {
  static constexpr size_t kWords = 4094;
  std::atomic<int32_t> taken, mark;
  int32_t words[kWords];
};

// Loading a GPU's kernels or allocating its pinned memory can wait for the kernels that are
// running, and keep other threads from launching theirs. So only `open` and `reserve_*` do either,
// and for a GPU they are called before a program runs. The others throw at what is missing.
class Lane {
 public:
  static constexpr uint64_t kStagingBytes = 16 << 20;

  // Lanes last as long as the process. `stream` is null for a CPU device.
  static Lane& open(const LaneName& name, Transport::Stream stream);
  static Lane& of(const LaneName& name);

  Transport& transport() { return *transport_; }
  Workspace workspace() const { return Workspace(isa_, threads_, crew_); }

  // The mailbox for payloads of this size. Sizes are rounded up to powers of two.
  void reserve_mailbox(uint64_t bytes);
  const Mailbox& mailbox(uint64_t bytes) const;
  // Says that a job has been posted, or soon will be.
  void wake();

  // Pinned memory for notes, and for fetches, of which one uses it at a time.
  void reserve_staging();
  std::byte* staging() const;
  Note* take_note();  // Null if none is free.
  void set_mark(Transport::Stream stream, Note& note, int32_t value);
  // Once the stream gets there, `step` is the number of the step that it is in, or else zero.
  void mark_step(Transport::Stream stream, bool begins);
  int32_t step() const;
  std::mutex staging_turn;
  std::atomic<int> stalled_fetches{0};  // While there is one, no other starts.

 private:
  Lane(std::unique_ptr<Transport> transport, std::string_view isa, int threads, int number);

  void serve();
  bool run_posted_jobs();

  const std::unique_ptr<Transport> transport_;
  const std::string isa_;
  const int threads_;
  const Crew crew_;
  // The serving thread never takes this, since whoever holds it may be waiting for the device.
  std::mutex allocating_;
  std::array<std::atomic<const Mailbox*>, 33> mailboxes_{};
  std::atomic<std::byte*> staging_{nullptr};
  SharedMemory notes_{};  // It is set before `staging_`. The first note is for `mark_step`.
  std::atomic<uint32_t> steps_{0};
  std::mutex sleeping_;
  std::condition_variable alarm_;
  bool woken_ = false;
};

// While held, no lane starts a job or a fetch. This shows what a program does meanwhile, or when
// the host stalls.
void hold_lanes(bool held);
bool lanes_are_held();
// Jobs that have been posted and not finished.
int outstanding_jobs();
// Zero while no device is in a marked step. It changes as they go on to other steps.
int64_t marked_steps();

// Why the last job or fetch that failed did so.
void record_failure(const char* reason);
std::string last_failure();

}  // namespace moejax
