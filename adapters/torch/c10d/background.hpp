// What goes on behind the program's back: a thread that follows calls to their ends, and failures that only it has
// seen.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "python_exit.hpp"
#include "transport.hpp"

namespace peerheap_torch {

/// Calls `poll` on the watcher thread until it returns true. It must not throw.
void watch(std::function<bool()> poll);

/// Runs `work` here, or for the watcher on a thread of its own, since a future's callback may wait for another future.
void run_callbacks(std::function<void()> work);

/// Waits until the watcher has polled everything once more, and the callbacks of what had ended are over.
void flush_watcher();

/// A failure that is never `heard`, by being handed to the program, makes the exit status 1.
enum class Heard : std::uint8_t { not_yet, now };
void note_failure(const Transport& transport, const std::exception_ptr& failure, Heard heard);

/// For a transport that the program has given up: none of its failures counts.
void forgive(const Transport& transport);

std::vector<std::string> unheard_failures();

}  // namespace peerheap_torch
