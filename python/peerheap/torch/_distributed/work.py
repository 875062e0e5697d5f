"""Where a process group's calls run, and the objects that stand for them meanwhile."""

import atexit
import contextlib
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from peerheap import _core
from peerheap._communicator import Communicator
from peerheap._errors import Timeout
from peerheap._messages import Request

Job = Callable[[Communicator], object]

_cpu_runners: "weakref.WeakSet[CpuRunner]" = weakref.WeakSet()
_unseen: dict[str, None] = {}  # the errors of asynchronous calls that the program has not got, in order


@atexit.register
def _finish_asynchronous_calls() -> None:
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # the program has crashed
        return
    for runner in list(_cpu_runners):
        runner.join()
    for message in _unseen:
        _core.fail_at_exit(message.encode())


def _seen(error: BaseException | None) -> BaseException | None:
    _unseen.pop(str(error), None)
    return error


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Leaving `torch.cuda.stream` sets the device that was current, which starts a context there if it has none."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class Work(dist.Work):
    """A call that is complete, or on a GPU, in the caller's stream."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)

    def _finish(self) -> None:
        """Holds the current stream, or on the CPU the caller."""

    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout, it blocks the host on a GPU too. The call goes on after one."""
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise Timeout(f"wait: the call was not complete after {timeout.total_seconds():g} s")
                time.sleep(0.0002)
        self._finish()
        return True

    def synchronize(self) -> None:
        self._finish()

    def block_current_stream(self) -> None:
        self._finish()

    def result(self) -> list[Tensor]:
        self._finish()
        return self._outputs

    def _new_future(self) -> "torch.futures.Future[list[Tensor]]":
        return torch.futures.Future(devices=list({x.device for x in self._outputs if x.is_cuda}))

    def get_future(self) -> Any:
        future = self._new_future()
        future.set_result(self.result())
        return future


class InThread(Work):
    def __init__(self, outputs: Sequence[Tensor], outcome: "Future[None]") -> None:
        super().__init__(outputs)
        self._outcome = outcome

    def _finish(self) -> None:
        if error := _seen(self._outcome.exception()):
            raise error

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        return _seen(self._outcome.exception()) if self._outcome.done() else None

    def get_future(self) -> Any:
        over: torch.futures.Future[None] = torch.futures.Future()
        # Only an exception in a callback is one to PyTorch's C++ too.
        future = over.then(lambda _: self.result())
        self._outcome.add_done_callback(lambda _: over.set_result(None))
        return future


class InStream(Work):
    """What has been queued on the current stream so far."""

    def __init__(self, outputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(outputs)
        self._stream = torch.cuda.current_stream(device)
        self._end = self._stream.record_event()

    def _finish(self) -> None:
        torch.cuda.current_stream(self._stream.device).wait_event(self._end)

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def get_future(self) -> Any:
        with _on_stream(self._stream):  # a future makes its own events there
            return super().get_future()


class Transfer(Work):
    """Sends and receives. `unpack` puts what has come in its place, and says whether that took a copy."""

    def __init__(self, outputs: Sequence[Tensor], request: Request, unpack: Callable[[], bool]) -> None:
        super().__init__(outputs)
        self._request, self._unpack = request, unpack
        self._unpacked: Work | None = None

    def _finish(self) -> None:
        self._request.wait()
        if self._unpacked is None:
            device = self._outputs[0].device
            self._unpacked = InStream([], device) if self._unpack() and device.type == "cuda" else Work([])
        self._unpacked.wait()  # which may have been on another stream

    def is_completed(self) -> bool:
        done = self._request.done()
        if done:
            self._finish()
        return done


class CoalescedWork(Work):
    def __init__(self, parts: Sequence[Work]) -> None:
        super().__init__([x for part in parts for x in part._outputs])
        self._parts = parts

    def _finish(self) -> None:
        for part in self._parts:
            part._finish()

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)


class CpuRunner:
    """Runs a communicator's collectives in the order of issue: on the caller's thread if nothing is queued."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._queue: queue.SimpleQueue[tuple[Job, bool, Future[None]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Future[None] | None = None
        _cpu_runners.add(self)

    def run(self, job: Job, outputs: Sequence[Tensor], inputs: Sequence[Tensor], aside: bool) -> Work:
        # A future's callback runs on the thread, and may wait for a call that it makes.
        if not aside or threading.current_thread() is self._thread:
            self.join()
            try:
                job(self.comm)
            except Exception as error:
                _seen(error)
                raise
            return Work(outputs)
        if self._thread is None:
            # It must not keep a process alive that has crashed.
            self._thread = threading.Thread(target=self._serve, name="peerheap-group", daemon=True)
            self._thread.start()
        outcome: Future[None] = Future()
        self._last = outcome
        self._queue.put((job, torch.is_inference_mode_enabled(), outcome))
        return InThread(outputs, outcome)

    def join(self) -> None:
        if threading.current_thread() is self._thread:
            while not self._queue.empty() and self._run_next():
                pass
        elif self._last is not None:
            self._last.exception()

    def stop(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """False once it has been stopped."""
        entry = self._queue.get()
        if entry is None:
            self.stop()  # for the loop around this one
            return False
        job, inference, outcome = entry
        try:
            with torch.inference_mode(inference):
                job(self.comm)
        except Exception as error:
            _unseen[str(error)] = None
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        return True


class GpuRunner:
    """An asynchronous call runs on a stream of its own, beside the caller's later work."""

    def __init__(self, comm: Communicator) -> None:
        self.comm, self._device = comm, torch.device(comm.device)
        self._side = torch.cuda.Stream(self._device, priority=-1)

    def run(self, job: Job, outputs: Sequence[Tensor], inputs: Sequence[Tensor], aside: bool) -> Work:
        if not aside:
            job(self.comm)
            return InStream(outputs, self._device)
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        with _on_stream(self._side):
            job(self.comm)
            for x in (*outputs, *inputs):
                x.record_stream(self._side)
            return InStream(outputs, self._device)

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._side)

    def stop(self) -> None:
        pass
