// The device's side of an exchange, in PTX, which the driver compiles. cpu_transport.cc has the
// same steps in C++, and transport.h the structures whose offsets appear here.
#pragma once

namespace moejax {

constexpr unsigned kCarryThreads = 256;  // The other kernels have one thread.

inline constexpr char kCudaKernels[] = R"(
.version 7.0
.target sm_80
.address_size 64

.visible .entry claim(.param .u64 slots, .param .u32 count, .param .u64 wanted,
                      .param .u64 ticket) {
  .reg .pred %p;
  .reg .u32 %count, %index, %chosen, %status, %job, %word;
  .reg .u64 %slot, %address;
  ld.param.u64 %slot, [slots];
  ld.param.u32 %count, [count];
  ld.param.u64 %address, [wanted];
  mov.u32 %index, 0;
  mov.u32 %chosen, 0xffffffff;
  mov.u32 %status, 0;
  mov.u32 %job, 0;
  ld.global.u32 %word, [%address];
  setp.eq.u32 %p, %word, 0;
  @%p bra write;
  mov.u32 %status, 3;
next:
  setp.ge.u32 %p, %index, %count;
  @%p bra write;
  atom.acq_rel.gpu.global.exch.b32 %word, [%slot], 1;
  setp.eq.u32 %p, %word, 0;
  @%p bra found;
  add.u32 %index, %index, 1;
  add.u64 %slot, %slot, 64;
  bra next;
found:
  ld.relaxed.sys.global.u32 %job, [%slot+4];
  ld.acquire.sys.global.u32 %word, [%slot+8];
  setp.eq.u32 %p, %word, %job;
  add.u32 %job, %job, 1;
  selp.u32 %chosen, %index, %chosen, %p;
  selp.u32 %status, 0, 2, %p;
  @!%p st.release.gpu.global.u32 [%slot], 0;
write:
  ld.param.u64 %address, [ticket];
  st.global.u32 [%address], %chosen;
  st.global.u32 [%address+4], %status;
  st.global.u32 [%address+8], %job;
  ret;
}

// A thread moves one word. The grid's x runs through the rows of every parcel in turn.
.visible .entry carry(.param .u64 payloads, .param .u64 capacity, .param .u64 ticket, .param .u32 back,
                      .param .align 8 .b8 parcels[96]) {
  .reg .pred %p, %back, %stays;
  .reg .u32 %row, %column, %rows, %words, %slot, %word;
  .reg .u64 %parcel, %own, %shared, %offset, %wide;
  mov.u64 %parcel, parcels;
  mov.u32 %row, %ctaid.x;
next:
  ld.param.u32 %rows, [%parcel+24];
  setp.lt.u32 %p, %row, %rows;
  @%p bra found;
  sub.u32 %row, %row, %rows;
  add.u64 %parcel, %parcel, 32;
  bra next;
found:
  mov.u32 %column, %ctaid.y;
  mov.u32 %words, %ntid.x;
  mov.u32 %word, %tid.x;
  mad.lo.u32 %column, %column, %words, %word;
  ld.param.u32 %words, [%parcel+28];
  setp.ge.u32 %p, %column, %words;
  @%p ret;

  mov.u32 %word, 1;
  ld.param.u64 %wide, [%parcel+8];
  setp.ne.u64 %p, %wide, 0;
  mad.wide.u32 %wide, %row, 4, %wide;
  @%p ld.global.u32 %word, [%wide];
  ld.param.u64 %wide, [ticket];
  ld.global.u32 %slot, [%wide];
  setp.eq.u32 %stays, %word, 0;
  setp.eq.u32 %p, %slot, 0xffffffff;
  or.pred %stays, %stays, %p;

  cvt.u64.u32 %offset, %column;
  mad.wide.u32 %offset, %row, %words, %offset;
  ld.param.u64 %own, [%parcel];
  mad.lo.u64 %own, %offset, 4, %own;
  ld.param.u64 %shared, [payloads];
  mad.lo.u64 %shared, %offset, 4, %shared;
  ld.param.u64 %offset, [%parcel+16];
  add.u64 %shared, %shared, %offset;
  ld.param.u64 %offset, [capacity];
  cvt.u64.u32 %wide, %slot;
  mad.lo.u64 %shared, %wide, %offset, %shared;

  ld.param.u32 %word, [back];
  setp.ne.u32 %back, %word, 0;
  @%back bra inward;
  @%stays ret;
  ld.global.u32 %word, [%own];
  st.relaxed.sys.global.u32 [%shared], %word;
  ret;
inward:
  mov.u32 %word, 0;
  @!%stays ld.relaxed.sys.global.u32 %word, [%shared];
  st.global.u32 [%own], %word;
  ret;
}

.visible .entry post(.param .u64 slots, .param .u64 ticket) {
  .reg .pred %p;
  .reg .u32 %index, %job;
  .reg .u64 %slot, %address;
  ld.param.u64 %address, [ticket];
  ld.global.u32 %index, [%address];
  ld.global.u32 %job, [%address+8];
  setp.eq.u32 %p, %index, 0xffffffff;
  @%p ret;
  ld.param.u64 %slot, [slots];
  mad.wide.u32 %slot, %index, 64, %slot;
  st.release.sys.global.u32 [%slot+4], %job;
  ret;
}

.visible .entry await(.param .u64 slots, .param .u64 ticket, .param .u64 nanoseconds,
                      .param .u64 receipt) {
  .reg .pred %p;
  .reg .u32 %index, %status, %job, %word;
  .reg .u64 %slot, %address, %now, %deadline;
  ld.param.u64 %address, [ticket];
  ld.global.u32 %index, [%address];
  ld.global.u32 %status, [%address+4];
  ld.global.u32 %job, [%address+8];
  setp.eq.u32 %p, %index, 0xffffffff;
  @%p bra write;
  ld.param.u64 %slot, [slots];
  mad.wide.u32 %slot, %index, 64, %slot;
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
  bra judge;
finished:
  ld.relaxed.sys.global.u32 %status, [%slot+12];
judge:
  setp.eq.u32 %p, %status, 0;
  selp.u32 %index, %index, 0xffffffff, %p;
write:
  ld.param.u64 %address, [receipt];
  st.global.u32 [%address], %index;
  st.global.u32 [%address+4], %status;
  st.global.u32 [%address+8], %job;
  ret;
}

.visible .entry release(.param .u64 slots, .param .u64 ticket) {
  .reg .pred %p;
  .reg .u32 %index;
  .reg .u64 %slot, %address;
  ld.param.u64 %address, [ticket];
  ld.global.u32 %index, [%address];
  setp.eq.u32 %p, %index, 0xffffffff;
  @%p ret;
  ld.param.u64 %slot, [slots];
  mad.wide.u32 %slot, %index, 64, %slot;
  st.release.gpu.global.u32 [%slot], 0;
  ret;
}
)";

}  // namespace moejax
