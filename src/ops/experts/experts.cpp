#include "peerheap/experts.hpp"

#include "ops/experts/plan.hpp"

namespace peerheap {

Experts::Experts(Communicator& comm, const ExpertOptions& options)
    : plan_(std::make_unique<detail::ExpertPlan>(detail::context_of(comm), options)) {}

Experts::Experts(Experts&& other) noexcept = default;
Experts& Experts::operator=(Experts&& other) noexcept = default;
Experts::~Experts() = default;

detail::ExpertPlan& detail::plan_of(const Experts& experts) {
  if (!experts.plan_) throw InvalidArgument("the Experts have been moved from");
  return *experts.plan_;
}

void Experts::dispatch(const DispatchArrays& arrays, StreamRef stream) {
  detail::plan_of(*this).run(arrays, ops::Half::both, stream);
}
void Experts::begin(const DispatchArrays& arrays, StreamRef stream) {
  detail::plan_of(*this).run(arrays, ops::Half::begin, stream);
}
void Experts::end(const DispatchArrays& arrays, StreamRef stream) {
  detail::plan_of(*this).run(arrays, ops::Half::end, stream);
}
void Experts::combine(const CombineArrays& arrays, StreamRef stream) {
  detail::plan_of(*this).run(arrays, ops::Half::both, stream);
}
void Experts::begin(const CombineArrays& arrays, StreamRef stream) {
  detail::plan_of(*this).run(arrays, ops::Half::begin, stream);
}
void Experts::end(const CombineArrays& arrays, StreamRef stream) {
  detail::plan_of(*this).run(arrays, ops::Half::end, stream);
}

int Experts::first_expert() const { return static_cast<int>(detail::plan_of(*this).first_expert()); }
int Experts::local_experts() const { return static_cast<int>(detail::plan_of(*this).local_experts()); }
std::size_t Experts::capacity() const { return detail::plan_of(*this).capacity(); }
std::size_t Experts::rows() const { return detail::plan_of(*this).rows(); }
std::size_t Experts::route_size() const { return detail::plan_of(*this).route_size(); }
std::size_t Experts::workspace_bytes() const { return detail::plan_of(*this).workspace_bytes(); }

}  // namespace peerheap
