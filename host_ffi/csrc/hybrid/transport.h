// All that differs between a GPU and a CPU when a program talks to the host's threads.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

namespace moejax {

// How an exchange or a fetch ended. host_ffi/exchange.py has the same numbers.
enum Status : int32_t { kDone = 0, kFailed = 1, kStalled = 2, kCrowded = 3 };

// The state of one exchange, in memory that both sides can reach. A slot is at rest when
// `finished` equals `posted`.
struct alignas(64) Slot {
  std::atomic<uint32_t> taken;     // By a submit, until its wait. Only the device looks at it.
  std::atomic<uint32_t> posted;    // Jobs that the device has handed over.
  std::atomic<uint32_t> finished;  // Jobs that the host has ended,
  std::atomic<uint32_t> status;    // and how the last one did.
};

// What submit tells wait. It lies in device memory, as all must that changes between replays of a
// graph, and the program fills it with zeros before the submit.
struct Ticket {
  int32_t slot;  // Negative if there is nothing to carry.
  int32_t status;
  uint32_t job = 0;
  uint32_t arrived = 0, decided = 0, left = 0;  // For a kernel's blocks, which leave them zero.
};

// Words on the device. They say yes if any is not zero, or if there are none.
struct Marks {
  const int32_t* words = nullptr;
  uint32_t count = 0;
};

// An array of 32-bit words on the device, and its place in a slot's payload.
struct Parcel {
  void* array;
  Marks marks;  // Whether the first row travels. Those of the other rows follow.
  uint64_t offset;
  uint32_t rows, words;
};

// Memory that the host and the device can both reach, each at its own address. It is never freed,
// since a recorded graph may be replayed at any time.
struct SharedMemory {
  std::byte* host;
  uint64_t device;
};

// Slots, and then each one's payload.
struct Mailbox {
  SharedMemory memory;
  uint32_t slots;
  uint64_t capacity;

  Slot& slot(int index) const { return reinterpret_cast<Slot*>(memory.host)[index]; }
  uint64_t payload_offset(int index) const { return slots * sizeof(Slot) + index * capacity; }
};

// Methods that take a stream act in its order, and their pointers are the device's.
class Transport {
 public:
  using Stream = void*;
  using Parcels = std::array<Parcel, 3>;
  virtual ~Transport() = default;

  // Whether work can be posted with no call on the host, as by a replayed graph.
  virtual bool posts_silently() const = 0;
  virtual SharedMemory allocate(uint64_t bytes) = 0;

  // If the job is wanted, takes a free slot, copies the marked rows to it, and posts it. Fails at
  // once if a stalled job still has that slot.
  virtual void submit(Stream, const Mailbox&, Ticket*, Marks wanted, const Parcels&) = 0;
  // Copies the marked rows back if the job is done in time, and gives up the slot. Rows that do
  // not come back are zero.
  virtual void wait(Stream, const Mailbox&, Ticket*, uint64_t nanoseconds, const Parcel& reply,
                    int32_t* status) = 0;

  // The rest are never recorded in a graph. A read that is not to shared memory needs a `drain`.
  virtual void read(Stream, void* host, const void* device, uint64_t bytes) = 0;
  virtual void write(Stream, int32_t* device, int32_t value) = 0;
  virtual void drain(Stream) = 0;
  // Uploads come from shared memory, and run beside every stream.
  virtual void upload(void* device, const std::byte* host, uint64_t bytes) = 0;
  virtual void finish_uploads() = 0;
};

std::unique_ptr<Transport> cpu_transport();
// For the GPU that the stream belongs to.
std::unique_ptr<Transport> cuda_transport(Transport::Stream stream);

}  // namespace moejax
