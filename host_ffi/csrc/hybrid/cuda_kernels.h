// The device's side of an exchange, in PTX, which the driver compiles. cpu_transport.cc has the
// same steps in C++, and transport.h the structures whose offsets appear here.
//
// Both kernels have one plan. The block that starts first decides: it claims a slot, or awaits the
// host. All blocks then carry pieces of rows, and the one that leaves last posts the job, or gives
// the slot back. So a block waits only for one that is already running, and the grid need not be
// on the chip all at once.
#pragma once

#include <string>

namespace moejax {

// A block moves one piece of a row at a time. A thread loads its four words before it stores any,
// since a read across the bus is slow to return.
constexpr unsigned kBlockThreads = 256, kPieceWords = 4 * kBlockThreads;
// These have 244 KiB under way, which should fill the bus, and leave most of the chip free while
// they wait. The number is prime, so that marks with a period fall on all blocks alike.
constexpr unsigned kMostBlocks = 61;

namespace ptx_text {

// Follows a kernel's own parameters. `%leads` is true in one thread of the grid.
inline constexpr char kArrive[] = R"(
    .param .u64 slots, .param .u64 payloads, .param .u64 capacity, .param .u64 ticket,
    .param .align 8 .b8 parcels[120]) {
  .reg .pred %p, %first, %leads, %marked, %has_slot, %carries, %in0, %in1, %in2, %in3;
  .reg .u32 %thread, %blocks, %index, %count, %chosen, %status, %job, %word, %w0, %w1, %w2, %w3;
  .reg .u32 %parcels_left, %piece, %pieces, %across, %row, %column, %words;
  .reg .u64 %ticket, %slot, %payload, %parcel, %address, %offset, %own, %shared, %now, %deadline;
  ld.param.u64 %ticket, [ticket];
  mov.u32 %thread, %tid.x;
  mov.u32 %blocks, %nctaid.x;
  setp.eq.u32 %first, %thread, 0;
  mov.u32 %word, 1;
  @%first atom.relaxed.gpu.global.add.u32 %word, [%ticket+12], 1;
  setp.eq.u32 %leads, %word, 0;
)";

// The leader's block looks for a mark, and the leader then takes a slot.
inline constexpr char kClaim[] = R"(
  barrier.red.or.pred %p, 0, %leads;
  @!%p bra follow;
  ld.param.u32 %count, [mark_count];
  setp.eq.u32 %marked, %count, 0;
  mov.u32 %index, %thread;
scan:
  setp.ge.u32 %p, %index, %count;
  or.pred %p, %p, %marked;
  @%p bra scanned;
  ld.param.u64 %address, [marks];
  mad.wide.u32 %address, %index, 4, %address;
  ld.global.u32 %word, [%address];
  setp.ne.u32 %marked, %word, 0;
  add.u32 %index, %index, 256;
  bra scan;
scanned:
  barrier.red.or.pred %marked, 0, %marked;
  @!%leads bra follow;

  mov.u32 %chosen, 0xffffffff;
  mov.u32 %status, 0;
  mov.u32 %job, 0;
  @!%marked bra claimed;
  ld.param.u64 %slot, [slots];
  ld.param.u32 %count, [slot_count];
  mov.u32 %index, 0;
  mov.u32 %status, 3;
next_slot:
  setp.ge.u32 %p, %index, %count;
  @%p bra claimed;
  atom.acquire.gpu.global.exch.b32 %word, [%slot], 1;
  setp.eq.u32 %p, %word, 0;
  @%p bra found;
  add.u32 %index, %index, 1;
  add.u64 %slot, %slot, 64;
  bra next_slot;
found:
  ld.relaxed.sys.global.u32 %job, [%slot+4];
  ld.acquire.sys.global.u32 %word, [%slot+8];
  setp.eq.u32 %p, %word, %job;
  add.u32 %job, %job, 1;
  selp.u32 %chosen, %index, %chosen, %p;
  selp.u32 %status, 0, 2, %p;
  @!%p st.release.gpu.global.u32 [%slot], 0;
claimed:
  st.global.u32 [%ticket], %chosen;
  st.global.u32 [%ticket+8], %job;
)";

// Only the leader watches the host and the clock, so all blocks agree on how the job ended.
inline constexpr char kAwait[] = R"(
  @!%leads bra follow;
  ld.global.u32 %chosen, [%ticket];
  ld.global.u32 %status, [%ticket+4];
  ld.global.u32 %job, [%ticket+8];
  setp.eq.u32 %p, %chosen, 0xffffffff;
  @%p bra report;
  ld.param.u64 %slot, [slots];
  mad.wide.u32 %slot, %chosen, 64, %slot;
  ld.param.u64 %deadline, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %deadline, %deadline, %now;
poll:
  mov.u64 %now, %globaltimer;
  ld.acquire.sys.global.u32 %word, [%slot+8];
  setp.eq.u32 %p, %word, %job;
  @%p bra finished;
  setp.lt.u64 %p, %now, %deadline;
  @%p bra poll;
  mov.u32 %status, 2;
  bra report;
finished:
  ld.relaxed.sys.global.u32 %status, [%slot+12];
report:
  ld.param.u64 %address, [outcome];
  st.global.u32 [%address], %status;
)";

// The leader announces `%status`, and every thread learns what was decided.
inline constexpr char kAgree[] = R"(
  st.global.u32 [%ticket+4], %status;
  st.release.gpu.global.u32 [%ticket+16], 1;
follow:
  mov.u32 %word, 1;
  @%first ld.acquire.gpu.global.u32 %word, [%ticket+16];
  setp.eq.u32 %p, %word, 0;
  @%p bra follow;
  barrier.sync 0;
  ld.global.u32 %chosen, [%ticket];
  ld.global.u32 %status, [%ticket+4];
  ld.global.u32 %job, [%ticket+8];
  setp.ne.u32 %has_slot, %chosen, 0xffffffff;
  setp.eq.u32 %carries, %status, 0;
  and.pred %carries, %carries, %has_slot;
  ld.param.u64 %slot, [slots];
  mad.wide.u32 %slot, %chosen, 64, %slot;
  ld.param.u64 %payload, [payloads];
  ld.param.u64 %offset, [capacity];
  cvt.u64.u32 %address, %chosen;
  mad.lo.u64 %payload, %address, %offset, %payload;
)";

// The head of a loop in which the blocks take turns at the pieces of every parcel. It gives the
// addresses of this thread's first word, which of its four lie in the row, and whether they travel.
inline constexpr char kEachPiece[] = R"(
  mov.u64 %parcel, parcels;
  mov.u32 %parcels_left, 3;
  mov.u32 %piece, %ctaid.x;
next_piece:
  ld.param.u32 %row, [%parcel+32];
  ld.param.u32 %words, [%parcel+36];
  add.u32 %across, %words, 1023;
  div.u32 %across, %across, 1024;
  mul.lo.u32 %pieces, %row, %across;
  setp.lt.u32 %p, %piece, %pieces;
  @%p bra locate;
  sub.u32 %piece, %piece, %pieces;
  add.u64 %parcel, %parcel, 40;
  sub.u32 %parcels_left, %parcels_left, 1;
  setp.ne.u32 %p, %parcels_left, 0;
  @%p bra next_piece;
  bra leave;
locate:
  div.u32 %row, %piece, %across;
  mul.lo.u32 %column, %row, %across;
  sub.u32 %column, %piece, %column;
  mad.lo.u32 %column, %column, 1024, %thread;
  add.u32 %piece, %piece, %blocks;
  setp.lt.u32 %in0, %column, %words;
  @!%in0 bra next_piece;

  cvt.u64.u32 %offset, %column;
  mad.wide.u32 %offset, %row, %words, %offset;
  ld.param.u64 %own, [%parcel];
  mad.lo.u64 %own, %offset, 4, %own;
  ld.param.u64 %shared, [%parcel+24];
  add.u64 %shared, %shared, %payload;
  mad.lo.u64 %shared, %offset, 4, %shared;
  sub.u32 %words, %words, %column;
  setp.lt.u32 %in1, 256, %words;
  setp.lt.u32 %in2, 512, %words;
  setp.lt.u32 %in3, 768, %words;

  ld.param.u64 %address, [%parcel+8];
  ld.param.u32 %count, [%parcel+16];
  mul.lo.u32 %index, %row, %count;
  mad.wide.u32 %address, %index, 4, %address;
  setp.eq.u32 %marked, %count, 0;
next_mark:
  setp.eq.u32 %p, %count, 0;
  or.pred %p, %p, %marked;
  @%p bra move;
  ld.global.u32 %word, [%address];
  setp.ne.u32 %marked, %word, 0;
  add.u64 %address, %address, 4;
  sub.u32 %count, %count, 1;
  bra next_mark;
move:
  and.pred %marked, %marked, %carries;
)";

inline constexpr char kSend[] = R"(
  @!%marked bra next_piece;
  ld.global.u32 %w0, [%own];
  @%in1 ld.global.u32 %w1, [%own+1024];
  @%in2 ld.global.u32 %w2, [%own+2048];
  @%in3 ld.global.u32 %w3, [%own+3072];
  st.relaxed.sys.global.u32 [%shared], %w0;
  @%in1 st.relaxed.sys.global.u32 [%shared+1024], %w1;
  @%in2 st.relaxed.sys.global.u32 [%shared+2048], %w2;
  @%in3 st.relaxed.sys.global.u32 [%shared+3072], %w3;
  bra next_piece;
)";

inline constexpr char kReceive[] = R"(
  mov.u32 %w0, 0;
  mov.u32 %w1, 0;
  mov.u32 %w2, 0;
  mov.u32 %w3, 0;
  @!%marked bra store;
  ld.relaxed.sys.global.u32 %w0, [%shared];
  @%in1 ld.relaxed.sys.global.u32 %w1, [%shared+1024];
  @%in2 ld.relaxed.sys.global.u32 %w2, [%shared+2048];
  @%in3 ld.relaxed.sys.global.u32 %w3, [%shared+3072];
store:
  st.global.u32 [%own], %w0;
  @%in1 st.global.u32 [%own+1024], %w1;
  @%in2 st.global.u32 [%own+2048], %w2;
  @%in3 st.global.u32 [%own+3072], %w3;
  bra next_piece;
)";

// One thread gets past this, and all that the grid has moved is ordered before what it does next.
inline constexpr char kLeave[] = R"(
leave:
  barrier.sync 0;
  @!%first ret;
  atom.acq_rel.gpu.global.add.u32 %word, [%ticket+20], 1;
  add.u32 %word, %word, 1;
  setp.ne.u32 %p, %word, %blocks;
  @%p ret;
)";

inline constexpr char kResetCounters[] = R"(
  st.global.u32 [%ticket+12], 0;
  st.global.u32 [%ticket+16], 0;
  st.global.u32 [%ticket+20], 0;
  ret;
}
)";

}  // namespace ptx_text

inline const std::string& cuda_kernels() {
  using namespace ptx_text;
  static const std::string text =
      std::string(".version 7.0\n.target sm_80\n.address_size 64\n") +

      ".visible .entry submit(.param .u32 slot_count, .param .u64 marks, .param .u32 mark_count," +
      kArrive + kClaim + kAgree + "  @!%carries bra leave;" + kEachPiece + kSend + kLeave +
      "  @%has_slot st.release.sys.global.u32 [%slot+4], %job;" + kResetCounters +

      ".visible .entry wait(.param .u64 nanoseconds, .param .u64 outcome," + kArrive + kAwait +
      kAgree + kEachPiece + kReceive + kLeave +
      "  @%has_slot st.release.gpu.global.u32 [%slot], 0;" + kResetCounters;
  return text;
}

}  // namespace moejax
