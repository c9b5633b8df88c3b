// The device is this process: each step happens at once. cuda_kernels.h has the same steps in PTX.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <new>
#include <thread>

#include "transport.h"

namespace moejax {
namespace {

using namespace std::chrono_literals;

bool is_marked(Marks marks, uint64_t row = 0) {
  const int32_t* own = marks.words + row * marks.count;
  return !marks.count || std::any_of(own, own + marks.count, [](int32_t word) { return word; });
}

Ticket claim(const Mailbox& mailbox) {
  for (uint32_t index = 0; index < mailbox.slots; ++index) {
    Slot& slot = mailbox.slot(index);
    if (slot.taken.exchange(1)) continue;
    if (const uint32_t posted = slot.posted; slot.finished == posted) {
      return {int32_t(index), kDone, posted + 1};
    }
    slot.taken = 0;
    return {-1, kStalled};
  }
  return {-1, kCrowded};
}

int32_t await(const Slot& slot, uint32_t job, uint64_t nanoseconds) {
  const auto start = std::chrono::steady_clock::now();
  while (slot.finished != job) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > std::chrono::nanoseconds(nanoseconds)) return kStalled;
    // The job needs this core more than we do.
    waited < 50us ? std::this_thread::yield() : std::this_thread::sleep_for(20us);
  }
  return slot.status;
}

void carry(const Mailbox& mailbox, const Ticket& ticket, const Parcel& parcel, bool back) {
  const uint64_t bytes = uint64_t{4} * parcel.words;
  for (uint32_t row = 0; row < parcel.rows; ++row) {
    std::byte* own = static_cast<std::byte*>(parcel.array) + row * bytes;
    if (ticket.slot >= 0 && ticket.status == kDone && is_marked(parcel.marks, row)) {
      std::byte* shared =
          mailbox.memory.host + mailbox.payload_offset(ticket.slot) + parcel.offset + row * bytes;
      std::memcpy(back ? own : shared, back ? shared : own, bytes);
    } else if (back) {
      std::memset(own, 0, bytes);
    }
  }
}

class CpuTransport final : public Transport {
  bool posts_silently() const override { return false; }

  SharedMemory allocate(uint64_t bytes) override {
    auto* memory = new (std::align_val_t{64}) std::byte[bytes];
    return {memory, reinterpret_cast<uint64_t>(memory)};
  }

  void submit(Stream, const Mailbox& mailbox, Ticket* ticket, Marks wanted,
              const Parcels& parcels) override {
    *ticket = is_marked(wanted) ? claim(mailbox) : Ticket{-1, kDone};
    if (ticket->slot < 0) return;
    for (const Parcel& parcel : parcels) carry(mailbox, *ticket, parcel, false);
    mailbox.slot(ticket->slot).posted = ticket->job;
  }

  void wait(Stream, const Mailbox& mailbox, Ticket* ticket, uint64_t nanoseconds,
            const Parcel& reply, int32_t* status) override {
    Slot* slot = ticket->slot < 0 ? nullptr : &mailbox.slot(ticket->slot);
    if (slot) ticket->status = await(*slot, ticket->job, nanoseconds);
    *status = ticket->status;
    carry(mailbox, *ticket, reply, true);
    if (slot) slot->taken = 0;
  }

  void read(Stream, void* host, const void* device, uint64_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void write(Stream, int32_t* device, int32_t value) override {
    std::atomic_ref(*device).store(value);
  }
  void drain(Stream) override {}
  void upload(void* device, const std::byte* host, uint64_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void finish_uploads() override {}
};

}  // namespace

std::unique_ptr<Transport> cpu_transport() { return std::make_unique<CpuTransport>(); }

}  // namespace moejax
