"""Meetings in a store that holds what earlier attempts left."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import peerheap
from peerheap._store import Rounds


class Store(dict):
    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)


def attempt(store, ranks, word, seconds):
    """What each of those ranks, of three, gets in two rounds."""

    def take_part(rank):
        gather = Rounds("test").through(store, rank, 3, seconds)
        return [gather(f"{word}{number}{rank}".encode()) for number in range(2)]

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(take_part, ranks))


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from(range(3)), unique=True), max_size=3), st.permutations(range(3)))
def test_earlier_attempts_neither_stand_in_nor_block(earlier, order):
    store = Store()
    for ranks in earlier:
        with contextlib.suppress(peerheap.Timeout):
            attempt(store, ranks, "old", 0.02)
    assert attempt(store, order, "new", 30) == [[[b"new00", b"new01", b"new02"], [b"new10", b"new11", b"new12"]]] * 3


@pytest.mark.parametrize("absent", range(3))
def test_the_rank_that_is_absent_now_is_named(absent):
    store = Store()
    attempt(store, range(3), "old", 30)
    with pytest.raises(peerheap.Timeout, match=f"rank {absent} did not join") as caught:
        attempt(store, [rank for rank in range(3) if rank != absent], "new", 1)
    assert caught.value.rank == absent
