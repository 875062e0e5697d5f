"""An all-gather through a key-value store that may still hold the keys of earlier attempts.

Rank 0 opens a meeting under a new random name. Each other rank answers the latest name with its part and a random
token, and rank 0 publishes them all. A rank accepts only a result with its own token. So no old key can stand in for a
rank or keep one out, and ranks need not agree on how many attempts there were.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from peerheap._errors import Timeout


class Store(Protocol):
    """As torch.distributed has them."""

    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...


def _polls(seconds: float) -> Iterator[None]:
    """Yields at growing intervals until the deadline."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        time.sleep(min(0.0001 + waited / 8, 0.05))
    yield


class _RendezvousRound:
    def __init__(self, store: Store, prefix: str, rank: int, size: int, seconds: float) -> None:
        self._store, self._prefix, self._rank, self._size, self._seconds = store, prefix, rank, size, seconds

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _late(self, name: str | None) -> Timeout:
        absent = (peer for peer in range(1, self._size) if name and not self._store.check([f"{name}/{peer}"]))
        peer = next(absent, 0)
        late = Timeout(f"init: rank {peer} did not join in time")
        late.rank, late.operation = peer, "init"
        return late

    def lead(self, mine: str) -> list[str]:
        name = f"{self._prefix}/{secrets.token_hex(16)}"
        self._store.set(self._prefix, name)
        keys = [f"{name}/{peer}" for peer in range(1, self._size)]
        if keys and not any(self._store.check(keys) for _ in _polls(self._seconds)):
            raise self._late(name)
        entries = [mine, *(self._store.get(key).decode() for key in keys)]
        self._store.set(f"{name}/all", " ".join(entries))
        return entries

    def follow(self, mine: str) -> list[str]:
        answered = None
        for _ in _polls(self._seconds):
            # In this order, since rank 0 may publish the result and open a later meeting at any moment.
            latest = self._read(self._prefix)
            result = self._read(f"{answered}/all") if answered else None
            if result and mine in result.split():
                return result.split()
            if latest and latest != answered:
                self._store.set(f"{latest}/{self._rank}", mine)
                answered = latest
        raise self._late(answered if answered and not self._store.check([f"{answered}/all"]) else None)


class Rounds:
    """Numbers a rank's all-gathers under one prefix. One that failed is not counted, so that it can be tried again."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._done = prefix, 0

    def through(self, store: Store, rank: int, size: int, seconds: float) -> Callable[[bytes], list[bytes]]:
        def all_gather(mine: bytes) -> list[bytes]:
            meeting = _RendezvousRound(store, f"{self._prefix}/{self._done}", rank, size, seconds)
            entry = f"{secrets.token_hex(16)}:{mine.hex()}"
            entries = meeting.follow(entry) if rank else meeting.lead(entry)
            self._done += 1
            return [bytes.fromhex(each.partition(":")[2]) for each in entries]

        return all_gather
