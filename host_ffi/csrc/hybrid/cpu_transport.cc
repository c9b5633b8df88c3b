// The device is this process: each step happens at once. cuda_kernels.h has the same steps in PTX.
#include <chrono>
#include <cstring>
#include <new>
#include <thread>

#include "transport.h"

namespace moejax {
namespace {

using namespace std::chrono_literals;

class CpuTransport final : public Transport {
  bool posts_silently() const override { return false; }

  SharedMemory allocate(uint64_t bytes) override {
    auto* memory = new (std::align_val_t{64}) std::byte[bytes];
    return {memory, reinterpret_cast<uint64_t>(memory)};
  }

  void claim(Stream, const Mailbox& mailbox, const int32_t* wanted, Ticket* ticket) override {
    *ticket = {-1, *wanted ? kCrowded : kDone, 0};
    for (uint32_t index = 0; *wanted && index < mailbox.slots; ++index) {
      Slot& slot = mailbox.slot(index);
      if (slot.taken.exchange(1)) continue;
      if (const uint32_t posted = slot.posted; slot.finished == posted) {
        *ticket = {int32_t(index), kDone, posted + 1};
      } else {
        ticket->status = kStalled;
        slot.taken = 0;
      }
      return;
    }
  }

  void carry(Stream, const Mailbox& mailbox, const Ticket* ticket, const Parcels& parcels,
             bool back) override {
    for (const Parcel& parcel : parcels) {
      const auto* marks = reinterpret_cast<const int32_t*>(parcel.marks);
      const uint64_t bytes = uint64_t{4} * parcel.words;
      for (uint32_t row = 0; row < parcel.rows; ++row) {
        std::byte* own = reinterpret_cast<std::byte*>(parcel.array) + row * bytes;
        if (ticket->slot >= 0 && (!marks || marks[row])) {
          std::byte* shared = mailbox.memory.host + mailbox.payload_offset(ticket->slot) +
                              parcel.offset + row * bytes;
          std::memcpy(back ? own : shared, back ? shared : own, bytes);
        } else if (back) {
          std::memset(own, 0, bytes);
        }
      }
    }
  }

  void post(Stream, const Mailbox& mailbox, const Ticket* ticket) override {
    if (ticket->slot >= 0) mailbox.slot(ticket->slot).posted = ticket->job;
  }

  void await(Stream, const Mailbox& mailbox, const Ticket* ticket, uint64_t nanoseconds,
             Ticket* receipt) override {
    *receipt = *ticket;
    if (ticket->slot < 0) return;
    const Slot& slot = mailbox.slot(ticket->slot);
    const auto start = std::chrono::steady_clock::now();
    while (slot.finished != ticket->job) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > std::chrono::nanoseconds(nanoseconds)) {
        *receipt = {-1, kStalled, ticket->job};
        return;
      }
      // The job needs this core more than we do.
      waited < 50us ? std::this_thread::yield() : std::this_thread::sleep_for(20us);
    }
    receipt->status = slot.status;
    if (receipt->status != kDone) receipt->slot = -1;
  }

  void release(Stream, const Mailbox& mailbox, const Ticket* ticket) override {
    if (ticket->slot >= 0) mailbox.slot(ticket->slot).taken = 0;
  }

  void read(Stream, void* host, const void* device, uint64_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void write(Stream, int32_t* device, int32_t value) override { *device = value; }
  void upload(void* device, const std::byte* host, uint64_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void finish_uploads() override {}
};

}  // namespace

std::unique_ptr<Transport> cpu_transport() { return std::make_unique<CpuTransport>(); }

}  // namespace moejax
