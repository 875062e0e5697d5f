"""The collectives that are fused with a tensor-parallel model's arithmetic."""

from collections.abc import Sequence
from typing import TypeVar

from peerheap import _core, _streams
from peerheap._arrays import Array
from peerheap._collectives import Algorithm, ReduceOp
from peerheap._errors import wrong_type

_A = TypeVar("_A", bound=Array)


class Layers:
    _core: _core.Rank
    _gpu: int | None

    def all_gather_matmul(
        self,
        x: Array,
        weights: Sequence[Array],
        outs: Sequence[Array],
        gathered: Array,
        *,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        chunk_rows: int = 0,
        x_scale: Array | None = None,
        weight_scales: Sequence[Array] | None = None,
        stream: object = None,
    ) -> None:
        """Joins all ranks' `x` into `gathered`, and puts `gathered @ weights[i]` into `outs[i]`. Collective.

        It multiplies its own shard at once, and each chunk of the others as it lands. The arrays are row-major, of
        float16, bfloat16 or float32; a weight may be transposed. `peerheap.torch` has a form that allocates.

        Args:
            axis: The one that is split, which is not the last.
            sizes: Each rank's length on it. By default they are even, and the first ranks take what is left over.
            chunk_rows: The most rows of one rank in one matmul. With 0 the library chooses whether to cut it up.
            x_scale: If `x` and the weights are float8_e4m3fn: one float32, or one for each row of `gathered`.
            weight_scales: Likewise for each weight, which must be transposed: one, or one for each column.
        """
        operation = "all_gather_matmul"
        scales = [] if weight_scales is None else weight_scales
        for name, arrays in (("weights", weights), ("outs", outs), ("weight_scales", scales)):
            if not isinstance(arrays, Sequence) or any(array is None for array in arrays):
                raise wrong_type(operation, name, arrays, "a list of arrays")
        chosen = _streams.choose(operation, self._gpu, stream, x, gathered, *weights, *outs)
        self._core.all_gather_matmul(
            x, list(weights), list(outs), gathered, axis, sizes, chunk_rows, x_scale, list(scales), chosen
        )

    def matmul_reduce_scatter(
        self,
        x: Array,
        weight: Array,
        out: _A,
        partial: Array,
        op: ReduceOp = "sum",
        *,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        chunk_rows: int = 0,
        x_scale: Array | None = None,
        weight_scale: Array | None = None,
        stream: object = None,
    ) -> _A:
        """Puts `x @ weight` into `partial`, and this rank's shard of all ranks' reduction into `out`. Collective.

        Each chunk leaves as soon as it is made. The rest is as in `all_gather_matmul`. Returns `out`.
        """
        chosen = _streams.choose("matmul_reduce_scatter", self._gpu, stream, x, weight, out, partial)
        self._core.matmul_reduce_scatter(
            x, weight, out, partial, op, axis, sizes, chunk_rows, x_scale, weight_scale, chosen
        )
        return out

    def all_reduce_rms_norm(
        self,
        x: _A,
        residual: _A,
        weight: Array,
        eps: float = 1e-6,
        *,
        out: _A | None = None,
        residual_out: _A | None = None,
        fp8_out: Array | None = None,
        fp8_scale: Array | None = None,
        algorithm: Algorithm = "automatic",
        max_blocks: int = 0,
        stream: object = None,
    ) -> tuple[_A, _A]:
        """Adds the sum of all ranks' `x` to `residual`, and puts the RMSNorm of its rows into `x`. Collective.

        `out` and `residual_out` take the two results instead, which are returned in that order. The arrays are
        row-major, of float16, bfloat16 or float32. A row's bits do not depend on the batch that it is in.
        `fp8_out` also gets the RMSNorm over `fp8_scale`, which is an array of one float32, in float8_e4m3fn.
        """
        chosen = _streams.choose("all_reduce_rms_norm", self._gpu, stream, x, residual, weight, out, residual_out)
        self._core.all_reduce_rms_norm(
            x, residual, weight, eps, out, residual_out, fp8_out, fp8_scale, algorithm, max_blocks, chosen
        )
        return x if out is None else out, residual if residual_out is None else residual_out
