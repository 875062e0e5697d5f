"""The accesses through which ranks synchronise, on the GPU and in Triton's interpreter. Addresses are int64 scalars.

Triton's own atomics would not do on a GPU, since PCIe and pinned memory have no remote ones. This is the counterpart of
peerheap/device/detail/ptx.hpp.
"""

import time

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A GPU looks at the clock, and for a failure, only now and then.
POLLS_A_LOOK = tl.constexpr(1 if INTERPRETED else 1024)

if INTERPRETED:

    def _word(address: tl.tensor) -> tl.tensor:
        return address.to(tl.pointer_type(tl.int64))

    def load(address: tl.tensor, order: tl.constexpr) -> tl.tensor:
        return tl.atomic_add(_word(address), 0, sem=order)

    def acquire(address: tl.tensor, bits: tl.constexpr) -> tl.tensor:
        word = address.to(tl.pointer_type(tl.int32 if bits == 32 else tl.int64))
        return tl.atomic_add(word, 0, sem="acquire").to(tl.int64)

    def store(address: tl.tensor, value: tl.tensor, order: tl.constexpr) -> None:
        tl.atomic_xchg(_word(address), value, sem=order)

    def exchange(address: tl.tensor, value: tl.tensor) -> tl.tensor:
        return tl.atomic_xchg(_word(address), value, sem="relaxed")

    def nanoseconds() -> tl.tensor:
        return tl.full((), time.monotonic_ns(), tl.int64)

    def pause(gpu_nanoseconds: tl.tensor) -> None:
        time.sleep(1e-4)

    def leads() -> tl.tensor:
        return tl.full((), 1, tl.int1)

    def all_threads(condition: tl.tensor) -> tl.tensor:
        return condition

else:

    @triton.jit
    def _run(code: tl.constexpr, first: tl.tensor, second: tl.tensor) -> tl.tensor:
        """$0 is the result, and $1 and $2 are the operands, all of 64 bits."""
        operands = [tl.cast(first, tl.int64), tl.cast(second, tl.int64)]
        return tl.inline_asm_elementwise(code, "=l,l,l", operands, tl.int64, is_pure=False, pack=1)

    @triton.jit
    def load(address: tl.tensor, order: tl.constexpr) -> tl.tensor:
        return _run("ld." + order + ".sys.global.b64 $0, [$1];", address, 0)

    @triton.jit
    def acquire(address: tl.tensor, bits: tl.constexpr) -> tl.tensor:
        return _run(
            "ld.acquire.sys.global.b32 $0, [$1];" if bits == 32 else "ld.acquire.sys.global.b64 $0, [$1];", address, 0
        )

    @triton.jit
    def store(address: tl.tensor, value: tl.tensor, order: tl.constexpr) -> None:
        _run("st." + order + ".sys.global.b64 [$1], $2;", address, value)

    @triton.jit
    def exchange(address: tl.tensor, value: tl.tensor) -> tl.tensor:
        """For a rank's private memory only."""
        return _run("atom.relaxed.sys.global.exch.b64 $0, [$1], $2;", address, value)

    @triton.jit
    def nanoseconds() -> tl.tensor:
        return _run("mov.u64 $0, %globaltimer;", 0, 0)

    @triton.jit
    def pause(gpu_nanoseconds: tl.tensor) -> None:
        if gpu_nanoseconds != 0:
            _run("{ .reg .b32 t; cvt.u32.u64 t, $1; nanosleep.u32 t; }", gpu_nanoseconds, 0)

    @triton.jit
    def leads() -> tl.tensor:
        """True in one thread of the program. Triton does not know that, so no tensor may be touched under it."""
        return _run("{ .reg .b32 t; mov.u32 t, %tid.x; cvt.u64.u32 $0, t; }", 0, 0) == 0

    @triton.jit
    def all_threads(condition: tl.tensor) -> tl.tensor:
        """A barrier that tells all the program's threads whether all have the condition. They may have diverged."""
        code: tl.constexpr = (
            "{ .reg .pred p; setp.ne.b64 p, $1, 0; barrier.red.and.pred p, 0, p; selp.b64 $0, 1, 0, p; }"
        )
        return _run(code, condition, 0) != 0
