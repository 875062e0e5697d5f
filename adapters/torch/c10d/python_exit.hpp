// Keeps the back end's threads away from the GIL while Python shuts down. Python ends a thread that asks for it then by
// unwinding the thread's stack, which aborts the process. A callback asks for it, and so may freeing a tensor or a
// group.
#pragma once

#include <functional>

namespace peerheap_torch {

/// Runs `work`, and Python's shutdown waits for it. Returns false, without running it, if it is too late for that.
bool run_before_python_exits(const std::function<void()>& work);

/// The same for a thread of the back end's. If it is too late, the thread sleeps until the process ends.
void run_or_park(const std::function<void()>& work);

/// Call it last before Python's shutdown, without the GIL.
void begin_python_exit();
bool python_is_exiting();

}  // namespace peerheap_torch
