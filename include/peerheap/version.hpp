#pragma once

namespace peerheap {

/// The library's release, as "major.minor.patch". All ranks of a job must run the same one.
const char* version() noexcept;

}  // namespace peerheap
