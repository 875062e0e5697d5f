#include "base/profiler_range.hpp"
#include "exec/schedule.hpp"
#include "ops/common/invocation.hpp"
#include "ops/one_sided/kernels.hpp"
#include "peerheap/progress.hpp"

namespace peerheap {
namespace {

/// The address at which kernels reach `count` of the words.
template <class Word>
Word* check_words(const ops::Invocation& call, std::span<Word> words, std::size_t offset, std::size_t count) {
  if (offset >= words.size()) call.refuse("offset ", offset, " is out of range for ", words.size(), " words");
  if (count == 0) call.refuse("count is 0, and must be positive");
  if (count > words.size() - offset)
    call.refuse(count, " words from offset ", offset, " do not fit an array of ", words.size());
  call.check_aligned("the array", words.data(), sizeof(Word));
  return reinterpret_cast<Word*>(call.check_array("the array", words).data) + offset;
}

void enqueue_alone(const ops::Invocation& call, const exec::Task& task) {
  exec::Schedule schedule(exec::Ordering::stream);
  schedule.add(task);
  call.launch(std::move(schedule));
}

template <class Word>
void write_value(const char* name, Communicator& comm, std::span<Word> words, std::size_t offset, Word value,
                 StreamRef stream) {
  const ops::ProfilerRange range(name);
  const ops::Invocation call(name, comm, stream);
  enqueue_alone(call, exec::Write{check_words(call, words, offset, 1), value, sizeof(Word)});
}

template <class Word>
void wait_for_value(const char* name, Communicator& comm, std::span<const Word> words, std::size_t offset, Word value,
                    StreamRef stream, const WaitValueOptions& options) {
  const ops::ProfilerRange range(name);
  const ops::Invocation call(name, comm, stream);
  if (!is_known(options.until)) call.refuse("until is not one of Until");
  const int writer = options.writer.value_or(comm.rank());
  if (writer < 0 || writer >= comm.size())
    call.refuse("writer ", writer, " is out of range for ", comm.size(), " ranks");
  using Kernel = kernel::WaitValue<Word>;
  const typename Kernel::Args args{call.context().workspace().comm, check_words(call, words, offset, 1), value,
                                   call.local_rank_of(writer), options.until == Until::equal};
  call.launch({kernel::OneSidedKernels::id<Kernel>(), &args, sizeof(args), exec::Ordering::stream});
}

}  // namespace

void stream_write_value32(Communicator& comm, std::span<std::uint32_t> words, std::size_t offset, std::uint32_t value,
                          StreamRef stream) {
  write_value("stream_write_value32", comm, words, offset, value, stream);
}

void stream_write_value64(Communicator& comm, std::span<std::uint64_t> words, std::size_t offset, std::uint64_t value,
                          StreamRef stream) {
  write_value("stream_write_value64", comm, words, offset, value, stream);
}

void memset32(Communicator& comm, std::span<std::uint32_t> words, std::size_t offset, std::uint32_t value,
              std::size_t count, StreamRef stream) {
  const ops::ProfilerRange range("memset32");
  const ops::Invocation call("memset32", comm, stream);
  enqueue_alone(call, exec::Fill{check_words(call, words, offset, count), value, count});
}

void stream_wait_value32(Communicator& comm, std::span<const std::uint32_t> words, std::size_t offset,
                         std::uint32_t value, StreamRef stream, const WaitValueOptions& options) {
  wait_for_value("stream_wait_value32", comm, words, offset, value, stream, options);
}

void stream_wait_value64(Communicator& comm, std::span<const std::uint64_t> words, std::size_t offset,
                         std::uint64_t value, StreamRef stream, const WaitValueOptions& options) {
  wait_for_value("stream_wait_value64", comm, words, offset, value, stream, options);
}

}  // namespace peerheap
