// Copies matrices from the host pool into a device buffer, while the device goes on computing.
#pragma once

#include <span>

#include "lane.h"

namespace moejax {

// `request`, on the device, is a mapping's handle, the first place to fill, and for each place
// from there on the index of a matrix, or -1 to leave it. The copy begins when the stream gets
// here, and nothing may use those places until `finish_fetch`. A handle of zero fetches nothing,
// and needs no finishing.
void start_fetch(Lane& lane, Transport::Stream stream, std::span<const int32_t> request,
                 std::span<std::byte> buffer, uint64_t matrix_bytes);

// Whatever it returns, nothing writes to the buffer afterwards.
Status finish_fetch(Lane& lane, const void* buffer, uint64_t nanoseconds);

}  // namespace moejax
