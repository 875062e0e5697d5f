#include "ops/halo/plan.hpp"

#include <array>

#include "base/profiler_range.hpp"
#include "base/sizes.hpp"
#include "ops/halo/kernels.hpp"
#include "runtime/call.hpp"

namespace peerheap::detail {
namespace {

using kernel::HaloKernels;
using kernel::Wire;
using ops::halo_planning;

template <template <Wire, class> class Kernel>
kernel::KernelId kernel_on(const ops::BufferLayout& buffer_layout, std::size_t unit) {
  if (!buffer_layout.sends_packets()) return HaloKernels::id<Kernel<Wire::payload, kernel::AnyUnit>>();
  switch (unit) {
    case 16: return HaloKernels::id<Kernel<Wire::packets, kernel::Item>>();
    case 8: return HaloKernels::id<Kernel<Wire::packets, std::uint64_t>>();
    case 4: return HaloKernels::id<Kernel<Wire::packets, std::uint32_t>>();
    case 2: return HaloKernels::id<Kernel<Wire::packets, std::uint16_t>>();
    default: return HaloKernels::id<Kernel<Wire::packets, kernel::AnyUnit>>();
  }
}

kernel::KernelId kernel_for(HaloPlan::Call call, const ops::BufferLayout& buffer_layout, std::size_t unit) {
  if (call == HaloPlan::Call::begin) return kernel_on<kernel::HaloBegin>(buffer_layout, unit);
  if (call != HaloPlan::Call::reverse) return kernel_on<kernel::HaloExchange>(buffer_layout, unit);
  return buffer_layout.sends_packets() ? HaloKernels::id<kernel::HaloReverse<Wire::packets>>()
                                       : HaloKernels::id<kernel::HaloReverse<Wire::payload>>();
}

ops::HaloGrid gather_requests(Context& context, const ops::HaloRequest& own) {
  std::vector<ops::HaloRequest> requests;
  for (const auto& part :
       context.agree(halo_planning, [&] { return own.checked(context.rank_map().size()).encode(); })) {
    requests.push_back(ops::HaloRequest::decode(part.bytes));
  }
  return ops::HaloGrid(std::move(requests));
}

/// The local ranks that this one waits for: those that share a face with it, or all if faces do not connect them all.
kernel::RankMask neighbours_of(const ops::HaloGrid& grid, const bootstrap::RankMap& rank_map) {
  using kernel::RankMask;
  const auto bit = [&](int rank) { return RankMask{1} << rank_map.local_rank_of(rank); };
  std::array<RankMask, rank_limit> adjacent{};
  RankMask all = 0;
  for (int rank = 0; rank < grid.ranks(); ++rank) {
    if (!rank_map.is_local(rank)) continue;
    all |= bit(rank);
    for (const ops::Face& face : grid.faces(rank)) {
      if (face.peer && rank_map.is_local(*face.peer))
        adjacent.at(static_cast<std::size_t>(rank_map.local_rank_of(rank))) |= bit(*face.peer);
    }
  }
  RankMask reached = 1;
  for (RankMask before = 0; std::exchange(before, reached) != reached;) {
    for (std::size_t rank = 0; rank < adjacent.size(); ++rank)
      reached |= kernel::has(before, static_cast<int>(rank)) ? adjacent.at(rank) : 0;
  }
  const int self = rank_map.rank();
  return (reached == all ? adjacent.at(static_cast<std::size_t>(rank_map.local_rank_of(self))) : all) & ~bit(self);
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
  context.with_host_group([&](bootstrap::HostGroup& host_group) {
    ops::HaloGrid grid = gather_requests(context, request);
    ops::BufferLayout placed(grid, host_group.name(), context.topology().link,
                             static_cast<std::size_t>(context.block_cap(request.options.max_blocks)));
    shared_ = std::make_shared<Shared>(
        Shared{context.context_ref(), std::move(grid), std::move(placed), context.number_a_plan()});
    shared_->neighbours = neighbours_of(shared_->grid, host_group.rank_map());
    const std::size_t bytes = shared_->buffer_layout.shared_bytes();
    context.on_all_machines(halo_planning, "", [&] {
      const auto& inbox = shared_->inbox =
          context.heap().allocate(halo_planning, bytes, 1, text("an inbox of ", bytes, " bytes"));
      host_group.together(halo_planning, [&] {
        const std::size_t flagged = buffer_layout().sends_packets() ? bytes : buffer_layout().flag_bytes;
        context.executor().clear(inbox->first + (static_cast<std::size_t>(inbox->local_rank) * inbox->stride), flagged);
        shared_->rounds = context.executor().allocate_private(buffer_layout().blocks * sizeof(kernel::Word));
        if (const ops::RemoteFaces remote_faces(buffer_layout(), host_group.rank_map()); remote_faces.bytes() != 0) {
          shared_->remote_faces = context.executor().allocate_private(remote_faces.bytes());
          shared_->transfers = remote_faces.transfers(shared_->remote_faces.get());
        }
        bind(context, {shared_->grid.request(host_group.name()).fields});
      });
    });
    std::vector<int> remote(shared_->transfers.size());
    std::ranges::transform(shared_->transfers, remote.begin(), &nccl::Transfer::peer);
    if (!remote.empty()) context.cluster()->collectives().connect(remote, host_group, halo_planning);
  });
}

HaloPlan HaloPlan::for_rows(const std::vector<ops::Lengths>& strides) const {
  Context& context = Context::usable(*shared_->context);
  FieldLayout row = shared_->grid.request(context.rank_map().rank()).fields.front();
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
  const ops::HaloTables tables(shared_->grid, context.rank_map(), buffer_layout(), arrays);
  Image image;
  const std::array offsets{image.add(tables.faces),      image.add(tables.sums),     image.add(tables.addends),
                           image.add(tables.levels),     image.add(tables.reversed), image.add(tables.intra_node),
                           image.add(tables.inter_node), image.add(tables.packed)};
  table_bytes_ = image.bytes().size();
  tables_ = context.executor().allocate_private(table_bytes_ + sizeof(kernel::FaceTask));
  if (table_bytes_ != 0) context.executor().write(tables_.get(), image.bytes().data(), table_bytes_);

  const auto table = [&](std::size_t offset, const std::vector<kernel::FaceTask>& tasks) {
    return Table(reinterpret_cast<const kernel::FaceTask*>(tables_.get() + offset), tasks.size());
  };
  unit_ = tables.unit();
  reversed_ = table(offsets[4], tables.reversed);
  intra_node_ = table(offsets[5], tables.intra_node);
  inter_node_ = table(offsets[6], tables.inter_node);
  packed_ = table(offsets[7], tables.packed);
  args_ = {.collective = {context.workspace_with_margin(), {}, nullptr, 0},
           .shared = shared_->inbox->first,
           .peer_stride = shared_->inbox->stride,
           .halves = {buffer_layout().flag_bytes, buffer_layout().flag_bytes + buffer_layout().half_bytes},
           .neighbours = shared_->neighbours,
           .rounds = reinterpret_cast<kernel::Word*>(shared_->rounds.get()),
           .faces = reinterpret_cast<const kernel::FaceTask*>(tables_.get() + offsets[0]),
           .sums = reinterpret_cast<const kernel::SumTask*>(tables_.get() + offsets[1]),
           .addends = reinterpret_cast<const kernel::Addend*>(tables_.get() + offsets[2]),
           .levels = reinterpret_cast<const kernel::Level*>(tables_.get() + offsets[3]),
           .face_count = static_cast<std::uint32_t>(tables.faces.size()),
           .sum_count = static_cast<std::uint32_t>(tables.sums.size()),
           .warps = static_cast<std::uint32_t>(buffer_layout().warps),
           .floating = 0,
           .sends = true,
           .arrays = {}};
  args_.arrays[halo_field_limit] = shared_->remote_faces.get();
  names_.clear();
  for (const FieldLayout& layout : arrays.layouts) {
    if (is_floating(layout.type)) args_.floating |= 1U << names_.size();
    names_.push_back(shared_->grid.request(0).field_name(names_.size()));
  }
  arrays_ = std::move(arrays);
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
  if (call == Call::reverse && !is_basic_type(layout.type)) {
    invocation.refuse(name, " must be ", basic_type_names());
  }
  return invocation.check_array(name, {array.data(), count, layout.type}).data;
}

exec::Launch HaloPlan::launch_of(Call call, const kernel::HaloArgs& args) const {
  std::uintptr_t bits = unit_;
  for (const std::byte* array : args.arrays) bits |= reinterpret_cast<std::uintptr_t>(array);
  return {kernel_for(call, buffer_layout(), lowest_bit(bits)),
          &args,
          sizeof(args),
          exec::Ordering::collective,
          static_cast<int>(buffer_layout().blocks),
          static_cast<int>(buffer_layout().threads)};
}

/// After `begin`, the network runs beside the stream. `end`, like any later collective, waits for it.
void HaloPlan::exchange_remote_faces(const ops::Invocation& invocation, Call call, const kernel::HaloArgs& args) const {
  using kernel::Direction, kernel::HaloPack;
  const auto with = [&](Table table) {
    kernel::HaloArgs changed = args;
    changed.faces = table.data();
    changed.face_count = static_cast<std::uint32_t>(table.size());
    return changed;
  };
  const bool async = call == Call::begin;
  const exec::StreamSlot stream_slot = async ? exec::StreamSlot::side : exec::StreamSlot::own;
  exec::Schedule schedule(exec::Ordering::collective,
                          async ? exec::Schedule::Join::later : exec::Schedule::Join::in_stream);

  kernel::HaloArgs packing = with(packed_);
  packing.shared = shared_->remote_faces.get();
  const auto packed = schedule.add(exec::Launch{
      call == Call::reverse ? HaloKernels::id<HaloPack<Direction::reverse>>()
                            : HaloKernels::id<HaloPack<Direction::forward>>(),
      &packing, sizeof(packing), exec::Ordering::stream,
      std::min(static_cast<int>(packed_.size()), invocation.context().block_cap(0)), kernel::block_threads});
  if (async) schedule.add(launch_of(call, with(intra_node_)));
  invocation.context().cluster()->collectives().exchange(
      schedule, stream_slot, runtime::Call::unpack(args.collective.call), shared_->transfers, packed);
  schedule.add(launch_of(call, call == Call::exchange ? args : with(async ? inter_node_ : reversed_)), stream_slot);
  invocation.launch(std::move(schedule));
}

void HaloPlan::run(Call call, std::span<const peerheap::ArrayRef> arrays, StreamRef stream) {
  const ops::ProfilerRange range(name_of(call));
  const ops::Invocation invocation(name_of(call), Context::usable(*shared_->context), stream);
  using enum ops::Half;
  const ops::Half half = std::array{both, begin, end, both}.at(static_cast<std::size_t>(call));
  shared_->halves.check_turn(invocation, half, "an exchange");
  if (arrays.size() != names_.size())
    invocation.refuse("the plan has ", names_.size(), " fields, and the call ", arrays.size());

  kernel::HaloArgs args = args_;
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
      runtime::Call{.operation = call == Call::reverse ? Operation::halo_reverse : Operation::halo_exchange,
                    .input = shared_->number}
          .pack();

  // `begin` too goes in the order of the collectives, which puts it behind the plan's last round on whatever stream.
  shared_->remote_faces&& call != Call::end ? exchange_remote_faces(invocation, call, args)
                                            : invocation.launch(launch_of(call, args));
  shared_->halves.note(invocation, half);
}

}  // namespace peerheap::detail
