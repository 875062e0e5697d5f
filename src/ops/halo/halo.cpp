#include "peerheap/halo.hpp"

#include "ops/halo/plan.hpp"

namespace peerheap {

using detail::HaloPlan;
using detail::plan_of;

HaloPlan& detail::plan_of(const Halo& halo) {
  if (!halo.plan_) throw InvalidArgument("the Halo has been moved from");
  return *halo.plan_;
}

Halo::Halo(Communicator& comm, const std::vector<FieldLayout>& fields, const std::vector<HaloAxis>& axes,
           const HaloOptions& options)
    : plan_(std::make_unique<HaloPlan>(detail::context_of(comm), ops::HaloRequest{fields, axes, options})) {}

Halo::Halo(Halo&& other) noexcept = default;
Halo& Halo::operator=(Halo&& other) noexcept = default;
Halo::~Halo() = default;

void Halo::exchange(const HaloFields& fields, StreamRef stream) {
  plan_of(*this).run(HaloPlan::Call::exchange, fields.arrays(), stream);
}

void Halo::begin(const HaloFields& fields, StreamRef stream) {
  plan_of(*this).run(HaloPlan::Call::begin, fields.arrays(), stream);
}

void Halo::end(const HaloFields& fields, StreamRef stream) {
  plan_of(*this).run(HaloPlan::Call::end, fields.arrays(), stream);
}

void Halo::reverse(const HaloFields& fields, StreamRef stream) {
  plan_of(*this).run(HaloPlan::Call::reverse, fields.arrays(), stream);
}

}  // namespace peerheap
