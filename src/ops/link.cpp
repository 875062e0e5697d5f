#include "ops/link.hpp"

#include <array>

#include "os/sizes.hpp"

namespace peerheap::ops {
namespace {

constexpr double at_gigabytes_a_second(double rate) { return 1e-3 / rate; }

// The rows for one GPU, pinned memory and the CPU are fitted to measurements. Those for NVLink and PCIe are not: they
// hold published latencies and bandwidths, beside the first row's figures for a block. Bytes sent within one GPU are
// nearly free, but are charged as on NVLink, so that nothing measured there leans on that.
constexpr std::array<LinkCosts, 5> table{{
    {"one GPU", 0.15, 2.4, at_gigabytes_a_second(370), at_gigabytes_a_second(80), 0.0005, 2 * kib, 0},
    {"NVLink", 1.0, 1.0, at_gigabytes_a_second(370), at_gigabytes_a_second(80), 0.0005, 2 * kib, 0},
    {"PCIe", 1.5, 1.5, at_gigabytes_a_second(25), at_gigabytes_a_second(80), 0.0005, 2 * kib, 0},
    {"pinned host memory", 4.0, 20.0, at_gigabytes_a_second(10), at_gigabytes_a_second(80), 0.0005, 2 * kib, 200},
    {"CPU", 0.15, 0.04, at_gigabytes_a_second(20), at_gigabytes_a_second(40), 0.02, 64 * kib, 0},
}};

}  // namespace

const LinkCosts& costs_of(Link link) { return table.at(static_cast<std::size_t>(link)); }

}  // namespace peerheap::ops
