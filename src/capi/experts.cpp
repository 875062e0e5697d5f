#include "capi/call.hpp"

namespace peerheap::capi {
namespace {

template <class Arrays>
void run_half(const Call& call, Experts& plan, void (Experts::*whole)(const Arrays&, StreamRef), const Arrays& arrays,
              peerheap_half half, peerheap_stream stream) {
  switch (half) {
    case PEERHEAP_WHOLE: return (plan.*whole)(arrays, stream_of(stream));
    case PEERHEAP_BEGIN: return plan.begin(arrays, stream_of(stream));
    case PEERHEAP_END: return plan.end(arrays, stream_of(stream));
    default: call.refuse("half", "is not one of peerheap_half");
  }
}

/// So that no product with it overflows. The plan refuses far fewer.
std::size_t checked_tokens(const Call& call, std::size_t tokens) {
  if (tokens > INT32_MAX) call.refuse("tokens", "is more than max_tokens");
  return tokens;
}

}  // namespace

extern "C" {

peerheap_status peerheap_experts_create(peerheap_comm* comm, const peerheap_expert_options* options,
                                        peerheap_experts** experts) {
  const Call call(__func__);
  return call.give(experts, [&] {
    const peerheap_expert_options& given = call.need(options, "options");
    const ExpertOptions chosen{given.num_experts,
                               given.top_k,
                               given.hidden,
                               given.max_tokens,
                               enum_of<DataType>(given.dtype),
                               enum_of<ExpertLayout>(given.layout),
                               given.capacity,
                               std::max<std::size_t>(given.alignment, 1),
                               given.fp8,
                               given.max_blocks};
    return new peerheap_experts{Experts(call.communicator(comm), chosen), chosen};
  });
}

peerheap_status peerheap_experts_get_info(const peerheap_experts* experts, peerheap_experts_info* info) {
  const Call call(__func__);
  return call.give(info, [&] {
    const Experts& plan = call.need(experts, "experts").plan;
    return peerheap_experts_info{plan.first_expert(), plan.local_experts(), plan.capacity(),
                                 plan.rows(),         plan.route_size(),    plan.workspace_bytes()};
  });
}

void peerheap_experts_destroy(peerheap_experts* experts) { delete experts; }

peerheap_status peerheap_experts_dispatch(peerheap_experts* experts, const void* input, const int32_t* expert_ids,
                                          size_t tokens, const peerheap_routed* routed, peerheap_half half,
                                          peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] {
    auto& [plan, options] = call.need(experts, "experts");
    const peerheap_routed& out = call.need(routed, "routed");
    const std::size_t values = plan.rows() * options.hidden;
    const auto local = static_cast<std::size_t>(plan.local_experts());
    const DispatchArrays arrays{{input, checked_tokens(call, tokens) * options.hidden, options.type},
                                {expert_ids, tokens * static_cast<unsigned>(options.top_k)},
                                {{out.tokens, values, options.fp8 ? DataType::float8_e4m3fn : options.type},
                                 {out.offsets, local},
                                 {out.counts, local},
                                 {out.route, plan.route_size()},
                                 {out.scales, values / fp8_group}}};
    run_half(call, plan, &Experts::dispatch, arrays, half, stream);
  });
}

peerheap_status peerheap_experts_combine(peerheap_experts* experts, const int32_t* route, const void* expert_output,
                                         const float* weights, void* output, size_t tokens, peerheap_half half,
                                         peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] {
    auto& [plan, options] = call.need(experts, "experts");
    CombineArrays arrays{{route, plan.route_size()},
                         {expert_output, plan.rows() * options.hidden, options.type},
                         std::nullopt,
                         {output, checked_tokens(call, tokens) * options.hidden, options.type}};
    if (weights != nullptr) arrays.weights = ConstArrayRef(weights, tokens * static_cast<unsigned>(options.top_k));
    run_half(call, plan, &Experts::combine, arrays, half, stream);
  });
}
}

}  // namespace peerheap::capi
