#include "ops/overlap/progress.hpp"
#include "ops/common/shards.hpp"
#include "ops/exchange/internode.hpp"
#include "ops/overlap/copy_pipeline.hpp"
#include "ops/p2p/request.hpp"

namespace peerheap {

Request ops::all_gather_with_progress(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                                      std::span<std::uint32_t> progress, std::size_t chunk) {
  constexpr std::size_t most_chunks = 1024;  // each is several calls of the host
  const std::size_t count = input.count();
  Checked in = call.check_array("input", input);
  const Checked out = call.check_sized("output", output, count * call.ranks(), input.type());
  call.check_apart_or_at("input", in, "output", out, call.self() * in.bytes);
  if (in.data == out.data + (call.self() * in.bytes)) in = {in.data, in.bytes};
  chunk = chunk == 0 || chunk > count / scale_of(input) ? std::max<std::size_t>(count, 1) : chunk * scale_of(input);
  const std::size_t chunks = divide_up(count, chunk);
  if (chunks > most_chunks) call.refuse("a shard would have ", chunks, " chunks, and may have ", most_chunks);
  if (progress.size() < chunks * call.ranks()) {
    call.refuse("progress has ", progress.size(), " words, and needs ", chunks * call.ranks(), ": ", chunks,
                " for each of ", call.ranks(), " ranks");
  }
  call.check_aligned("progress", progress.data(), sizeof(std::uint32_t));
  const Checked checked_words = call.check_array("progress", progress.first(chunks * call.ranks()));
  call.check_apart("progress", checked_words, "input", in);
  call.check_apart("progress", checked_words, "output", out);
  auto* words = reinterpret_cast<std::uint32_t*>(checked_words.data);

  call.describe(output);
  call.description.input = in.identity;
  call.description.output = chunk;
  const Sharding sharding{1, size_of(input.type()), call.share_out("", {}, output.count())};
  std::vector<Box> bands;
  for (std::size_t begin = 0; begin < count; begin += chunk) bands.push_back(Box{0, 1, begin, chunk}.within(count));

  exec::Schedule schedule(exec::Ordering::collective, exec::Schedule::Join::later);
  CopyEnginePipeline pipeline(call, schedule);
  const Mark cleared = chunks != 0 ? schedule.add(exec::Fill{words, 0, chunks * call.ranks()}) : exec::Schedule::none;
  if (call.spans_machines()) {
    call.recording = &schedule;
    internode::all_gather(call, in, out, ShardSizes::of(call, "output", output, {}), 0);
    if (chunks != 0) schedule.add(exec::Fill{words, 1, chunks * call.ranks()});
  } else {
    place_own_shard(pipeline, sharding, in.data, out.data);
    const Mark placed = chunks != 0 ? schedule.add(exec::Fill{words + (call.self() * chunks), 1, chunks}) : cleared;
    const auto tell = [&](std::size_t rank, std::size_t band, Mark /*mark*/) {
      schedule.add(exec::Write{words + (rank * chunks) + band, 1, sizeof(*words)}, exec::StreamSlot::side, {cleared});
    };
    gather_by_copies(pipeline, sharding, in, out.data, bands, tell);
    pipeline.poison(out, exec::StreamSlot::side, placed);
  }
  return detail::make_request(std::make_shared<detail::RequestState>(
      detail::RequestState{call.context().context_ref(), call.launch(std::move(schedule))}));
}

Request all_gather_with_progress(Communicator& comm, ConstArrayRef input, ArrayRef output,
                                 std::span<std::uint32_t> progress, StreamRef stream,
                                 const AllGatherWithProgressOptions& options) {
  ops::CollectiveCall call(Operation::all_gather_with_progress, comm, stream);
  return ops::all_gather_with_progress(call, input, output, progress, options.chunk_elements);
}

}  // namespace peerheap
