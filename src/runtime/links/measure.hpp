#pragma once

#include "runtime/context.hpp"

namespace peerheap::runtime {

/// The speed of the links among this machine's ranks, by the slowest rank's clock, so all get the same answer. It takes
/// a few milliseconds. Collective, for two ranks or more that have nothing under way.
tuning::LinkSpeed measure_links(detail::Context& context, const char* operation);

}  // namespace peerheap::runtime
