#include "ops/halo/plan.hpp"

#include <array>

#include "base/profiler_range.hpp"
#include "base/sizes.hpp"
#include "ops/halo/kernels.hpp"
#include "runtime/call.hpp"

namespace peerheap::detail {
namespace {

using ops::halo_planning;
using protocol::HaloKernels;
using protocol::Wire;

template <template <Wire, class> class Kernel>
protocol::KernelId kernel_on(const ops::Wiring& wiring, std::size_t unit) {
  if (!wiring.sends_packets()) return HaloKernels::id<Kernel<Wire::payload, protocol::AnyUnit>>();
  switch (unit) {
    case 16: return HaloKernels::id<Kernel<Wire::packets, protocol::Item>>();
    case 8: return HaloKernels::id<Kernel<Wire::packets, std::uint64_t>>();
    case 4: return HaloKernels::id<Kernel<Wire::packets, std::uint32_t>>();
    case 2: return HaloKernels::id<Kernel<Wire::packets, std::uint16_t>>();
    default: return HaloKernels::id<Kernel<Wire::packets, protocol::AnyUnit>>();
  }
}

protocol::KernelId kernel_for(HaloPlan::Call call, const ops::Wiring& wiring, std::size_t unit) {
  if (call == HaloPlan::Call::begin) return kernel_on<protocol::HaloBegin>(wiring, unit);
  if (call != HaloPlan::Call::reverse) return kernel_on<protocol::HaloExchange>(wiring, unit);
  return wiring.sends_packets() ? HaloKernels::id<protocol::HaloReverse<Wire::packets>>()
                                : HaloKernels::id<protocol::HaloReverse<Wire::payload>>();
}

ops::HaloGrid gather_requests(Context& context, const ops::HaloRequest& own) {
  std::vector<ops::HaloRequest> requests;
  for (const auto& part : context.agree(halo_planning, [&] { return own.checked(context.roster().size()).encode(); })) {
    requests.push_back(ops::HaloRequest::decode(part.bytes));
  }
  return ops::HaloGrid(std::move(requests));
}

/// Several tables, one after another, for a single copy to the processor.
class Image {
 public:
  template <class Row>
  std::size_t add(const std::vector<Row>& table) {
    if (table.empty()) return 0;
    const std::size_t offset = round_up(bytes_.size(), 128);
    const auto added = std::as_bytes(std::span(table));
    bytes_.resize(offset);
    bytes_.insert(bytes_.end(), added.begin(), added.end());
    return offset;
  }

  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace

const char* HaloPlan::name_of(Call call) {
  return std::array{"halo.exchange", "halo.begin", "halo.end", "halo.reverse"}.at(static_cast<std::size_t>(call));
}

HaloPlan::HaloPlan(Context& context, const ops::HaloRequest& request) {
  const ops::ProfilerRange range(halo_planning);
  context.watchdog().check();
  context.with_team([&](bootstrap::Team& team) {
    ops::HaloGrid grid = gather_requests(context, request);
    ops::Wiring wired(grid, team.name(), context.site().link,
                      static_cast<std::size_t>(context.block_cap(request.options.max_blocks)));
    shared_ = std::make_shared<Shared>(
        Shared{context.lifeline(), std::move(grid), std::move(wired), context.number_a_plan()});
    const std::size_t bytes = shared_->wiring.shared_bytes();
    context.on_all_machines(halo_planning, "", [&] {
      const auto& inbox = shared_->inbox =
          context.heap().allocate(halo_planning, bytes, 1, text("an inbox of ", bytes, " bytes"));
      team.together(halo_planning, [&] {
        const std::size_t flagged = wiring().sends_packets() ? bytes : wiring().flag_bytes;
        context.executor().clear(inbox->first + (static_cast<std::size_t>(inbox->seat) * inbox->stride), flagged);
        shared_->rounds = context.executor().allocate_private(wiring().blocks * sizeof(protocol::Word));
        if (const ops::Border border(wiring(), team.roster()); border.bytes() != 0) {
          shared_->border = context.executor().allocate_private(border.bytes());
          shared_->transfers = border.transfers(shared_->border.get());
        }
        bind(context, {shared_->grid.request(team.name()).fields});
      });
    });
  });
}

HaloPlan HaloPlan::for_rows(const std::vector<ops::Lengths>& strides) const {
  Context& context = Context::usable(*shared_->context);
  FieldLayout row = shared_->grid.request(context.roster().rank()).fields.front();
  if (row.shape.front() != 4 || strides.size() != 4) throw InvalidArgument("halo: the plan is not for four rows");
  row.shape.front() = 1;
  ops::HaloArrays arrays{{}, /*rows_apart=*/true};
  for (const ops::Lengths& these : strides) {
    row.strides = these;
    arrays.layouts.push_back(ops::complete_layout("halo: a halo", row, row.shape.size()));
  }
  HaloPlan plan = *this;
  plan.bind(context, std::move(arrays));
  return plan;
}

void HaloPlan::bind(Context& context, ops::HaloArrays arrays) {
  const ops::HaloTables tables(shared_->grid, context.roster(), wiring(), arrays);
  Image image;
  const std::array offsets{image.add(tables.faces),  image.add(tables.sums),     image.add(tables.addends),
                           image.add(tables.levels), image.add(tables.reversed), image.add(tables.near),
                           image.add(tables.far),    image.add(tables.packed)};
  table_bytes_ = image.bytes().size();
  tables_ = context.executor().allocate_private(table_bytes_ + sizeof(protocol::FaceTask));
  if (table_bytes_ != 0) context.executor().write(tables_.get(), image.bytes().data(), table_bytes_);

  const auto table = [&](std::size_t offset, const std::vector<protocol::FaceTask>& tasks) {
    return Table(reinterpret_cast<const protocol::FaceTask*>(tables_.get() + offset), tasks.size());
  };
  unit_ = tables.unit();
  reversed_ = table(offsets[4], tables.reversed);
  near_ = table(offsets[5], tables.near);
  far_ = table(offsets[6], tables.far);
  packed_ = table(offsets[7], tables.packed);
  args_ = {.collective = {context.patient_workspace(), {}, nullptr, 0},
           .shared = shared_->inbox->first,
           .peer_stride = shared_->inbox->stride,
           .halves = {wiring().flag_bytes, wiring().flag_bytes + wiring().half_bytes},
           .rounds = reinterpret_cast<protocol::Word*>(shared_->rounds.get()),
           .faces = reinterpret_cast<const protocol::FaceTask*>(tables_.get() + offsets[0]),
           .sums = reinterpret_cast<const protocol::SumTask*>(tables_.get() + offsets[1]),
           .addends = reinterpret_cast<const protocol::Addend*>(tables_.get() + offsets[2]),
           .levels = reinterpret_cast<const protocol::Level*>(tables_.get() + offsets[3]),
           .face_count = static_cast<std::uint32_t>(tables.faces.size()),
           .sum_count = static_cast<std::uint32_t>(tables.sums.size()),
           .warps = static_cast<std::uint32_t>(wiring().warps),
           .floating = 0,
           .sends = true,
           .arrays = {}};
  args_.arrays[halo_field_limit] = shared_->border.get();
  names_.clear();
  for (const FieldLayout& layout : arrays.layouts) {
    if (is_floating(layout.type)) args_.floating |= 1U << names_.size();
    names_.push_back(shared_->grid.request(0).field_name(names_.size()));
  }
  arrays_ = std::move(arrays);
}

void HaloPlan::check_turn(const ops::Invocation& invocation, Call call, StreamRef stream) const {
  if (!shared_->begun) {
    if (call == Call::end) invocation.refuse("this plan has not begun an exchange");
    return;
  }
  const bool same_capture = invocation.context().executor().capture_of(stream) == shared_->begun_in_capture;
  if (call == Call::end && !same_capture) invocation.refuse("a graph must capture both begin and end, or neither");
  // A capture that was given up between the two has sent nothing.
  if (call != Call::end && (same_capture || !shared_->begun_in_capture)) {
    invocation.refuse("this plan has begun an exchange, and needs its end first");
  }
}

std::byte* HaloPlan::check_array(const ops::Invocation& invocation, Call call, std::size_t index,
                                 const peerheap::ArrayRef& array) const {
  const FieldLayout& layout = arrays_.layouts[index];
  const char* name = names_[index].c_str();
  const std::size_t count = ops::extent_bytes(layout) / size_of(layout.type);
  if (array.type() != layout.type || array.count() < count) {
    invocation.refuse(name, " has ", array.count(), " elements of ", to_string(array.type()), ", and its layout needs ",
                      count, " of ", to_string(layout.type));
  }
  if (call == Call::reverse && layout.type == DataType::byte) {
    invocation.refuse(name, " must be ", reducible_type_names());
  }
  return invocation.check_array(name, {array.data(), count, layout.type}).data;
}

exec::Launch HaloPlan::launch_of(Call call, const protocol::HaloArgs& args) const {
  std::uintptr_t bits = unit_;
  for (const std::byte* array : args.arrays) bits |= reinterpret_cast<std::uintptr_t>(array);
  return {kernel_for(call, wiring(), lowest_bit(bits)),
          &args,
          sizeof(args),
          exec::Ordering::collective,
          static_cast<int>(wiring().blocks),
          static_cast<int>(wiring().threads)};
}

/// After `begin`, the network runs beside the stream. `end`, like any later collective, waits for it.
void HaloPlan::cross_border(const ops::Invocation& invocation, Call call, const protocol::HaloArgs& args) const {
  using protocol::Direction, protocol::HaloPack;
  const auto with = [&](Table table) {
    protocol::HaloArgs changed = args;
    changed.faces = table.data();
    changed.face_count = static_cast<std::uint32_t>(table.size());
    return changed;
  };
  const bool aside = call == Call::begin;
  const exec::Track track = aside ? exec::Track::side : exec::Track::own;
  exec::Schedule schedule(exec::Ordering::collective,
                          aside ? exec::Schedule::Join::later : exec::Schedule::Join::in_stream);

  protocol::HaloArgs packing = with(packed_);
  packing.shared = shared_->border.get();
  const auto packed = schedule.add(exec::Launch{
      call == Call::reverse ? HaloKernels::id<HaloPack<Direction::reverse>>()
                            : HaloKernels::id<HaloPack<Direction::forward>>(),
      &packing, sizeof(packing), exec::Ordering::stream,
      std::min(static_cast<int>(packed_.size()), invocation.context().block_cap(0)), protocol::block_threads});
  if (aside) schedule.add(launch_of(call, with(near_)));
  invocation.context().cluster()->collectives().exchange(schedule, track, ops::Call::unpack(args.collective.call),
                                                         shared_->transfers, 0, packed);
  schedule.add(launch_of(call, call == Call::exchange ? args : with(aside ? far_ : reversed_)), track);
  invocation.launch(std::move(schedule));
}

void HaloPlan::run(Call call, std::span<const peerheap::ArrayRef> arrays, StreamRef stream) {
  const ops::ProfilerRange range(name_of(call));
  const ops::Invocation invocation(name_of(call), Context::usable(*shared_->context), stream);
  check_turn(invocation, call, stream);
  if (arrays.size() != names_.size())
    invocation.refuse("the plan has ", names_.size(), " fields, and the call ", arrays.size());

  protocol::HaloArgs args = args_;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    args.arrays[index] = check_array(invocation, call, index, arrays[index]);
    // Fields may interleave, as the members of a struct do, so only the plainest overlap can be told.
    const auto* same = std::find(args.arrays, args.arrays + index, args.arrays[index]);
    if (same != args.arrays + index && !arrays_.rows_apart && ops::extent_bytes(arrays_.layouts[index]) != 0) {
      invocation.refuse(names_[index], " is the same array as ", names_[static_cast<std::size_t>(same - args.arrays)]);
    }
  }
  args.sends = call != Call::end;
  args.collective.call =
      ops::Call{.operation = call == Call::reverse ? Operation::halo_reverse : Operation::halo_exchange,
                .input = shared_->number}
          .pack();

  // `begin` too goes in the order of the collectives, which puts it behind the plan's last round on whatever stream.
  shared_->border&& call != Call::end ? cross_border(invocation, call, args) : invocation.launch(launch_of(call, args));
  shared_->begun = call == Call::begin;
  if (shared_->begun) shared_->begun_in_capture = invocation.context().executor().capture_of(stream);
}

}  // namespace peerheap::detail
