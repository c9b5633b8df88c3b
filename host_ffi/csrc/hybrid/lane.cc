#include "lane.h"

#include <bit>
#include <map>
#include <thread>
#include <utility>

#include "../check.h"
#include "../isa.h"
#include "job.h"

namespace moejax {
namespace {

using namespace std::chrono_literals;

// Exchanges of one size that may be under way at once, from as many threads or independent steps.
constexpr uint64_t kFewestSlots = 2, kMostSlots = 32, kMailboxBytes = 64 << 20;
constexpr int kNotes = 64;
// A GPU leaves the host's cores free, so its threads spin through the device's part of a layer.
constexpr auto kSpinForGpu = 2ms;

struct Globals {
  std::mutex creating, listing;  // `listing` is never held during a call of the driver.
  std::map<LaneName, Lane*> lanes;
  std::vector<const Mailbox*> mailboxes;
  std::string failure;
  std::atomic<bool> held{false};
};

Globals& globals() {
  static auto& instance = *new Globals;  // Never destroyed: lanes outlive `main`.
  return instance;
}

Lane* find_lane(const LaneName& name) {
  const std::lock_guard lock(globals().listing);
  const auto found = globals().lanes.find(name);
  return found == globals().lanes.end() ? nullptr : found->second;
}

template <typename T>
T* reserved(T* pointer) {
  check(pointer, "XLA ran a program without initializing its link to the host");
  return pointer;
}

}  // namespace

Lane& Lane::open(const LaneName& name, Transport::Stream stream) {
  if (Lane* lane = find_lane(name)) return *lane;
  const std::lock_guard lock(globals().creating);
  if (Lane* lane = find_lane(name)) return *lane;
  auto* lane = new Lane(name.cuda ? cuda_transport(stream) : cpu_transport(), name.isa,
                        name.threads, globals().lanes.size() + 1);
  const std::lock_guard listing(globals().listing);
  return *(globals().lanes[name] = lane);
}

Lane& Lane::of(const LaneName& name) { return *reserved(find_lane(name)); }

Lane::Lane(std::unique_ptr<Transport> transport, std::string_view isa, int threads, int number)
    : transport_(std::move(transport)),
      isa_(isa),
      threads_(threads),
      crew_{number, transport_->posts_silently() ? kSpinForGpu : Crew{}.spin} {
  workspace();  // Bad settings are refused now, not by every job.
  std::thread([this] { serve(); }).detach();
}

void Lane::reserve_mailbox(uint64_t bytes) {
  const uint64_t capacity = std::bit_ceil(bytes);
  std::atomic<const Mailbox*>& entry = mailboxes_.at(std::countr_zero(capacity));
  const std::lock_guard lock(allocating_);
  if (entry) return;
  Mailbox box{
      {}, uint32_t(std::clamp(kMailboxBytes / capacity, kFewestSlots, kMostSlots)), capacity};
  box.memory = transport_->allocate(box.payload_offset(box.slots));
  std::uninitialized_value_construct_n(&box.slot(0), box.slots);
  entry = new Mailbox(box);
  const std::lock_guard listing(globals().listing);
  globals().mailboxes.push_back(entry);
}

const Mailbox& Lane::mailbox(uint64_t bytes) const {
  return *reserved(mailboxes_.at(std::countr_zero(std::bit_ceil(bytes))).load());
}

void Lane::reserve_staging() {
  const std::lock_guard lock(allocating_);
  if (staging_) return;
  notes_ = transport_->allocate(kNotes * sizeof(Note));
  std::uninitialized_value_construct_n(reinterpret_cast<Note*>(notes_.host), kNotes);
  staging_ = transport_->allocate(kStagingBytes).host;
}

std::byte* Lane::staging() const { return reserved(staging_.load()); }

Note* Lane::take_note() {
  staging();
  for (int index = 1; index < kNotes; ++index) {
    Note& note = reinterpret_cast<Note*>(notes_.host)[index];
    if (!note.taken.exchange(1)) return note.mark = 0, &note;
  }
  return nullptr;
}

void Lane::set_mark(Transport::Stream stream, Note& note, int32_t value) {
  const uint64_t offset = reinterpret_cast<std::byte*>(&note.mark) - notes_.host;
  transport_->write(stream, reinterpret_cast<int32_t*>(notes_.device + offset), value);
}

void Lane::mark_step(Transport::Stream stream, bool begins) {
  staging();
  set_mark(stream, *reinterpret_cast<Note*>(notes_.host), begins ? 1 + steps_++ % INT32_MAX : 0);
}

int32_t Lane::step() const {
  return staging_ ? reinterpret_cast<Note*>(notes_.host)->mark.load() : 0;
}

void Lane::wake() {
  const std::lock_guard lock(sleeping_);
  woken_ = true;
  alarm_.notify_one();
}

void Lane::serve() {
  for (auto active = std::chrono::steady_clock::now();;) {
    const bool held = lanes_are_held(), worked = !held && run_posted_jobs();
    const auto now = std::chrono::steady_clock::now();
    if (worked) active = now;
    if (now - active < crew_.spin) {
      std::this_thread::yield();
      continue;
    }
    std::unique_lock lock(sleeping_);
    if (held || transport_->posts_silently()) {
      // Naps grow with the pause, so they add at most a tenth to it.
      const auto nap = std::min<std::chrono::nanoseconds>((now - active) / 10, 5ms);
      alarm_.wait_for(lock, nap, [&] { return woken_; });
    } else {
      alarm_.wait(lock, [&] { return woken_; });
    }
    if (std::exchange(woken_, false)) active = std::chrono::steady_clock::now();
  }
}

bool Lane::run_posted_jobs() {
  bool worked = false;
  for (const Mailbox* box : mailboxes_) {
    for (uint32_t index = 0; box && index < box->slots; ++index) {
      Slot& slot = box->slot(index);
      const uint32_t job = slot.posted;
      if (job == slot.finished || lanes_are_held()) continue;
      try {
        Workspace own = workspace();
        run_job(own, {box->memory.host + box->payload_offset(index), box->capacity});
        slot.status = kDone;
      } catch (const std::exception& error) {
        record_failure(error.what());
        slot.status = kFailed;
      }
      slot.finished = job;
      worked = true;
    }
  }
  return worked;
}

void hold_lanes(bool held) { globals().held = held; }
bool lanes_are_held() { return globals().held; }

int outstanding_jobs() {
  const std::lock_guard lock(globals().listing);
  int count = 0;
  for (const Mailbox* box : globals().mailboxes) {
    for (uint32_t i = 0; i < box->slots; ++i) count += box->slot(i).posted != box->slot(i).finished;
  }
  return count;
}

int64_t marked_steps() {
  const std::lock_guard lock(globals().listing);
  int64_t sum = 0;
  for (const auto& [name, lane] : globals().lanes) sum += lane->step();
  return sum;
}

void record_failure(const char* reason) {
  const std::lock_guard lock(globals().listing);
  globals().failure = reason;
}

std::string last_failure() {
  const std::lock_guard lock(globals().listing);
  return globals().failure;
}

}  // namespace moejax
