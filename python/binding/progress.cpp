// Words that streams write and wait for, and the gather that reports its progress through them.
#include "ops/overlap/progress.hpp"
#include "request.hpp"
#include "shards.hpp"
#include "view.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;

template <class Word>
std::span<Word> words_of(const Operation& call, const Array& array) {
  const char* wanted = sizeof(Word) == 4 ? "uint32" : "uint64";
  if (array.tensor().ndim != 1 || name_of(array.tensor().dtype) != wanted) {
    refuse(call.name(), array.name(), " must be a flat, contiguous array of ", wanted, ", and has shape ",
           tuple_text(array.geometry().shape()), " and dtype ", name_of(array.tensor().dtype));
  }
  return {reinterpret_cast<Word*>(array.data()), array.geometry().count()};
}

/// Calls `function(communicator, words, offset, value, stream)`.
template <class Word, class Function>
void on_word(const Operation& call, nb::handle words, Use use, nb::handle offset, nb::handle value,
             const Function& function) {
  const Array array = call.array("words", words, use);
  call.run(function, words_of<Word>(call, array), call.integer<std::size_t>("offset", offset),
           call.integer<Word>("value", value));
}

template <class Word, auto write>
void bind_write(RankClass& rank, const char* name) {
  rank.def(
      name,
      [name](Rank& self, nb::handle words, nb::handle offset, nb::handle value, Stream stream) {
        on_word<Word>({name, self, stream}, words, Use::write, offset, value, write);
      },
      "words"_a.none(), "offset"_a.none(), "value"_a.none(), "stream"_a.none());
}

template <class Word, auto wait>
void bind_wait(RankClass& rank, const char* name) {
  rank.def(
      name,
      [name](Rank& self, nb::handle words, nb::handle offset, nb::handle value, nb::handle until, nb::handle writer,
             Stream stream) {
        const Operation call(name, self, stream);
        const WaitValueOptions options{call.choice<Until>("until", until),
                                       writer.is_none() ? std::nullopt : std::optional(call.integer("writer", writer))};
        on_word<Word>(call, words, Use::read, offset, value,
                      [&](Communicator& comm, auto... rest) { wait(comm, rest..., options); });
      },
      "words"_a.none(), "offset"_a.none(), "value"_a.none(), "until"_a.none(), "writer"_a.none(), "stream"_a.none());
}

void set_words(Rank& rank, nb::handle words, nb::handle offset, nb::handle value, nb::handle count, Stream stream) {
  const Operation call("memset32", rank, stream);
  const auto how_many = call.integer<std::size_t>("count", count);
  on_word<std::uint32_t>(call, words, Use::write, offset, value,
                         [&](Communicator& comm, auto all, std::size_t first, std::uint32_t word, StreamRef on) {
                           memset32(comm, all, first, word, how_many, on);
                         });
}

PyRequest gather_with_progress(Rank& rank, nb::handle x, nb::handle out, nb::handle progress, nb::handle chunk_rows,
                               Stream stream) {
  const Operation call("all_gather_with_progress", rank, stream);
  const Array input = call.array("x", x, Use::read);
  const Array output = call.array("out", out, Use::write);
  const Array words = call.array("progress", progress, Use::write);
  const Sharded sharded = Sharded::check(call, input, output, nb::none());
  std::size_t chunk = 0;
  if (const auto rows = call.integer<std::size_t>("chunk_rows", chunk_rows); rows != 0) {
    const bool stacked = input.tensor().ndim != output.tensor().ndim;
    if (stacked && input.geometry().layout() != 0) refuse(call.name(), "x must be row-major for chunks of a stack");
    const auto all_rows = input.tensor().ndim == 0 ? 1 : static_cast<std::size_t>(input.tensor().shape[0]);
    if (rows < all_rows && !input.geometry().empty()) chunk = input.elements().count() / all_rows * rows;
  }
  Request request;
  const auto flags = words_of<std::uint32_t>(call, words);
  call.run_collective(
      peerheap::Operation::all_gather_with_progress, input, sharded.layout,
      [&](ops::CollectiveCall& collective, ArrayRef from, ArrayRef to) {
        request = ops::all_gather_with_progress(collective, from, to, flags, chunk);
      },
      input.elements(), output.elements());
  return PyRequest(request);
}

}  // namespace

void bind_progress(RankClass& rank) {
  bind_write<std::uint32_t, &stream_write_value32>(rank, "stream_write_value32");
  bind_write<std::uint64_t, &stream_write_value64>(rank, "stream_write_value64");
  bind_wait<std::uint32_t, &stream_wait_value32>(rank, "stream_wait_value32");
  bind_wait<std::uint64_t, &stream_wait_value64>(rank, "stream_wait_value64");
  rank.def("memset32", &set_words, "words"_a.none(), "offset"_a.none(), "value"_a.none(), "count"_a.none(),
           "stream"_a.none())
      .def("all_gather_with_progress", &gather_with_progress, "x"_a.none(), "out"_a.none(), "progress"_a.none(),
           "chunk_rows"_a.none(), "stream"_a.none());
}

}  // namespace peerheap::python
