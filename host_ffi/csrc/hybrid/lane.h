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

  // Pinned memory for fetches, which one of them uses at a time.
  void reserve_staging();
  std::byte* staging() const;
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

// Why the last job or fetch that failed did so.
void record_failure(const char* reason);
std::string last_failure();

}  // namespace moejax
