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

// What submit tells wait, and wait the program. It lies in device memory, as all must that changes
// between replays of a graph.
struct Ticket {
  int32_t slot;  // Negative if there is nothing to carry.
  int32_t status;
  uint32_t job;
};

// An array of 32-bit words on the device, and its place in a slot's payload.
struct Parcel {
  uint64_t array;
  uint64_t marks;  // Null, or an int32 for each row; a row whose mark is zero stays behind.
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

  // Takes a free slot, unless `*wanted` is zero. Fails at once if a stalled job still has it.
  virtual void claim(Stream, const Mailbox&, const int32_t* wanted, Ticket*) = 0;
  // Copies marked rows to the ticket's slot, or back from it. Rows that do not come back are zero.
  virtual void carry(Stream, const Mailbox&, const Ticket*, const Parcels&, bool back) = 0;
  virtual void post(Stream, const Mailbox&, const Ticket*) = 0;
  // The receipt names the slot only if its job was done in time.
  virtual void await(Stream, const Mailbox&, const Ticket*, uint64_t nanoseconds,
                     Ticket* receipt) = 0;
  virtual void release(Stream, const Mailbox&, const Ticket*) = 0;

  // For fetches, which are never recorded in a graph. `read` returns once the stream has run dry.
  virtual void read(Stream, void* host, const void* device, uint64_t bytes) = 0;
  virtual void write(Stream, int32_t* device, int32_t value) = 0;
  // Uploads come from shared memory, and run beside every stream.
  virtual void upload(void* device, const std::byte* host, uint64_t bytes) = 0;
  virtual void finish_uploads() = 0;
};

std::unique_ptr<Transport> cpu_transport();
// For the GPU that the stream belongs to.
std::unique_ptr<Transport> cuda_transport(Transport::Stream stream);

}  // namespace moejax
