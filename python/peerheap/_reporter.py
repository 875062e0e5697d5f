"""Calls the user's `on_error` on a thread of its own."""

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from peerheap import _core
from peerheap._errors import Error

Handler = Callable[[Error], object]
_PATIENCE = 10.0  # seconds that a handler gets when its communicator closes


class Reporter:
    """Communicators own it, and its thread does not, so a handler that refers to one does not keep it alive."""

    def __init__(self, failures: _core.Failures, handler: Handler) -> None:
        self._failures, self._handler = failures, handler
        arguments = (failures, weakref.ref(self))
        self._thread = threading.Thread(target=self._serve, args=arguments, name="peerheap-on-error", daemon=True)
        self._thread.start()

    @staticmethod
    def _serve(failures: _core.Failures, owner: "weakref.ref[Reporter]") -> None:
        while (error := failures.next()) is not None:
            reporter = owner()
            try:
                reporter._handler(error) if reporter else print(f"peerheap: error: {error}", file=sys.stderr)
            except Exception:
                traceback.print_exc()
            del reporter

    def flush(self) -> None:
        """Waits until the handler has had every failure so far."""
        deadline = time.monotonic() + _PATIENCE
        elsewhere = self._thread.is_alive() and self._thread is not threading.current_thread()
        while elsewhere and not self._failures.handled() and time.monotonic() < deadline:
            time.sleep(0.001)
