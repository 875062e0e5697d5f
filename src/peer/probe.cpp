#include "peer/probe.hpp"

#include "base/os/process.hpp"
#include "bootstrap/bytes.hpp"
#include "peerheap/limits.hpp"

namespace peerheap::peer {

Probe::Token Probe::new_token() { return bootstrap::fingerprint(os::random_token()); }

Probe::Probe(Driver& driver, int gpu)
    : driver_(driver),
      owned_stream_(driver.make_stream(gpu)),
      stream_{gpu, owned_stream_.get()},
      own_(driver.allocate(gpu, gpu, rank_limit * sizeof(Token))) {}

void Probe::write_by_kernel(const std::vector<std::byte*>& words, Token token) {
  std::vector<exec::Copy> copies;
  copies.reserve(words.size());
  for (std::byte* word : words) copies.push_back({word, own_.get(), sizeof(Token)});
  driver_.copy_with_host(stream_, {own_.get(), &token, sizeof(Token)});
  driver_.copy_by_kernel(stream_, copies);
  driver_.synchronize(stream_);
}

std::vector<Probe::Token> Probe::read_by_kernel(const std::vector<std::byte*>& words) {
  write_by_kernel({}, 0);  // or a lost read would leave the last token in its place
  std::vector<exec::Copy> copies;
  copies.reserve(words.size());
  for (const std::byte* word : words)
    copies.push_back({own_.get() + (copies.size() * sizeof(Token)), word, sizeof(Token)});
  driver_.copy_by_kernel(stream_, copies);
  return read(own_.get(), words.size());
}

std::vector<Probe::Token> Probe::read(const std::byte* words, std::size_t count) {
  std::vector<Token> tokens(count);
  driver_.copy_with_host(stream_, {tokens.data(), words, count * sizeof(Token)});
  driver_.synchronize(stream_);
  return tokens;
}

}  // namespace peerheap::peer
