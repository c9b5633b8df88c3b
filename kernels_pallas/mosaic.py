"""Compiles a kernel with Pallas's Mosaic GPU backend. Only a GPU's user imports this.

Mosaic keeps a scalar in one register of each thread, so the kernels' values are its scalars, and
have no layout that could be wrong. What Pallas has no operation for is written in MLIR or PTX.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf, vector

from kernels_pallas.threads import WARP, Carry, Launch, Memory, Place, Thread, Value

_SCALAR = plgpu.Layout.WG_SPLAT(())
_GLOBAL, _SHARED = 1, 3  # LLVM's address spaces.
# From JAX 0.12 on, an input must say that it is only read.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def run(launch: Launch, *inputs: Any, updated: Sequence[Any] = ()) -> list[Any]:
    """A `Runner`."""
    arrays, structure = jax.tree.flatten(inputs)
    axes = tuple(f"axis_{n}" for n in range(len(launch.grid)))
    in_place = [jax.new_ref(array) for array in updated]

    def body(*refs: Any) -> None:
        written = [*in_place, *refs[len(arrays) : len(refs) - len(launch.shared)]]
        read = [_Memory(ref, _GLOBAL, read_only=True) for ref in refs[: len(arrays)]]
        launch.kernel(
            _Thread(axes, launch.warps * WARP),
            *jax.tree.unflatten(structure, read),
            *(_Memory(ref, _GLOBAL) for ref in written),
            *(_Memory(ref, _SHARED) for ref in refs[len(refs) - len(launch.shared) :]),
        )

    results = plgpu.kernel(
        body,
        out_type=list(launch.results),
        scratch_types=[plgpu.SMEM(each.shape, each.dtype) for each in launch.shared],
        grid=launch.grid,
        grid_names=axes,
        num_threads=launch.warps // 4,
        thread_name="warpgroup",
        kernel_name=launch.name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*map(jnp.asarray, arrays))
    return [*map(jax.freeze, in_place), *results]


def _inline(
    emit: Callable[..., Sequence[Any]],
    results: Sequence[Any],
    values: Sequence[Value],
    refs: Sequence[tuple[Any, Any]] = (),
) -> list[Value]:
    """Calls `emit(*refs, *values)` while MLIR is made. `results` are the types of its values."""

    def lower(_: Any, refs: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        made = emit(*refs, *(value.registers.item() for value in values))
        signs = [None if dtype == jnp.float32 else True for dtype in results]
        return [
            mgpu.FragmentedArray.splat(value, (), is_signed=sign)
            for value, sign in zip(made, signs, strict=True)
        ]

    call = plgpu.inline_mgpu(
        arg_types=[[kind for _, kind in refs], [_SCALAR] * len(values)],
        return_type=[plgpu.ShapeDtypeStruct((), dtype, _SCALAR) for dtype in results],
    )
    return call(lower)([ref for ref, _ in refs], [jnp.asarray(value) for value in values])


def _assembly(text: str, results: Sequence[Any], operands: Sequence[Any], pure: bool) -> list[Any]:
    def constraint(kind: Any) -> str:
        return {"f32": "f", "i32": "r"}.get(str(kind), "l")

    kinds = [mgpu.utils.dtype_to_ir_type(dtype) for dtype in results]
    uses = [f"={constraint(kind)}" for kind in kinds] + [constraint(o.type) for o in operands]
    uses += [] if pure else ["~{memory}"]
    whole = llvm.StructType.get_literal(kinds) if kinds else ir.Type.parse("!llvm.void")
    whole = kinds[0] if len(kinds) == 1 else whole
    # Unless it is convergent, LLVM may copy a barrier into both arms of a branch that lanes divide.
    fixed = dict.fromkeys(["has_side_effects", "convergent"], not pure)
    made = cast(Any, llvm.inline_asm)(whole, operands, text, ",".join(uses), **fixed)
    if len(kinds) == 1:
        return [made]
    return [llvm.extractvalue(kind, made, [index]) for index, kind in enumerate(kinds)]


def _ptx(text: str, results: Sequence[Any], *values: Value, pure: bool = True) -> list[Value]:
    """What is not pure stays in its place, as an operation of several lanes must."""
    return _inline(lambda *operands: _assembly(text, results, operands, pure), results, values)


class _Memory(Memory):
    def __init__(self, ref: Any, space: int, read_only: bool = False) -> None:
        super().__init__(ref.shape, ref.dtype)
        self._ref = [(ref, plgpu.RefType(**_READ_ONLY if read_only else {}))]
        self._space, self._read_only = space, read_only

    def load(self, place: Place, count: int, offset: int = 0) -> list[Value]:
        size = math.gcd(count, 4)

        def emit(ref: Any, *place: Any) -> list[Any]:
            kind = ir.VectorType.get([size], mgpu.utils.dtype_to_ir_type(self.dtype))
            runs = [
                llvm.load(kind, address, alignment=4 * size, invariant=self._read_only)
                for address in self._addresses(ref, place, range(offset, offset + count, size))
            ]
            return [vector.extract(run, [], [index]) for run in runs for index in range(size)]

        return _inline(emit, [self.dtype] * count, place, self._ref)

    def store(
        self, place: Place, values: Sequence[Value], where: Value = True, offset: int = 0
    ) -> None:
        count, size = len(values), math.gcd(len(values), 4)

        def emit(ref: Any, wanted: Any, *operands: Any) -> list[Any]:
            kind = ir.VectorType.get([size], operands[0].type)
            addresses = self._addresses(ref, operands[count:], range(offset, offset + count, size))
            branch = scf.IfOp(wanted)  # type: ignore[call-arg]
            with ir.InsertionPoint(branch.then_block):  # type: ignore[attr-defined]
                for first, address in zip(range(0, count, size), addresses, strict=True):
                    run = vector.from_elements(kind, operands[first : first + size])
                    llvm.store(run, address, alignment=4 * size)
                scf.YieldOp([])
            return []

        typed = [jnp.asarray(value, self.dtype) for value in values]
        _inline(emit, [], [where, *typed, *place], self._ref)

    def prefetch(self, place: Place) -> None:
        self._at("prefetch.global.L2 [$0];", [], place)

    def count_arrival(self, place: Place) -> Value:
        return self._at("atom.acq_rel.gpu.global.add.s32 $0, [$1], 1;", [jnp.int32], place)[0]

    def _at(self, text: str, results: Sequence[Any], place: Place) -> list[Value]:
        def emit(ref: Any, *place: Any) -> list[Any]:
            return _assembly(text, results, self._addresses(ref, place, [0]), pure=False)

        return _inline(emit, results, place, self._ref)

    def _addresses(self, ref: Any, place: Sequence[Any], offsets: Sequence[int]) -> list[Any]:
        """Each index is widened before it is multiplied, since a stack may exceed 2³² bytes."""
        word, wide = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        address = mgpu.utils.memref_ptr(ref)
        if self._space == _GLOBAL:
            address = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL), address)
        for index, stride in zip(place, self.strides, strict=True):
            distance = arith.muli(arith.extui(wide, index), mgpu.c(stride, wide))
            address = mgpu.utils.getelementptr(address, [distance], word)
        return [mgpu.utils.getelementptr(address, [offset], word) for offset in offsets]


class _Thread(Thread):
    xp = jnp

    def __init__(self, axes: Sequence[str], threads: int) -> None:
        self.program, self.threads = tuple(map(jax.lax.axis_index, axes)), threads
        [self.index] = _inline(lambda: [mgpu.utils.thread_idx()], [jnp.int32], [])

    def repeat(
        self, condition: Callable[[Carry], Value], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        return jax.lax.while_loop(condition, body, carry)

    def when(self, condition: Value, body: Callable[[], None]) -> None:
        @pl.when(condition)
        def _() -> None:
            body()

    def barrier(self, threads: int) -> None:
        if threads == WARP:
            _ptx("bar.warp.sync -1;", [], pure=False)
        elif threads == self.threads:
            _ptx("bar.sync 0;", [], pure=False)
        else:  # A number in a register would reserve all 16 barriers, and fewer programs would fit.
            for run in range(self.threads // threads):
                text = f"bar.sync {run + 1}, {threads};"
                wait: Any = functools.partial(_ptx, text, [], pure=False)
                self.when(self.divide(self.index, threads)[0] == run, wait)

    def divide(self, number: Value, divisor: int) -> tuple[Value, Value]:
        quotient = jax.lax.div(jnp.uint32(number), jnp.uint32(divisor)).astype(jnp.int32)
        return quotient, number - quotient * divisor

    def reinterpret(self, value: Value, dtype: Any) -> Value:
        return jax.lax.bitcast_convert_type(value, dtype)

    def in_register(self, constant: int) -> Value:
        # The assembler cannot tell that this adds zero, nor that it is alike for all lanes.
        [zero] = _ptx("{ .reg .u32 a; mov.u32 a, %nctaid.z; shr.u32 $0, a, 20; }", [jnp.int32])
        return constant + zero * self.index

    def exp2(self, value: Value) -> Value:
        return _ptx("ex2.approx.ftz.f32 $0, $1;", [jnp.float32], value)[0]

    def halves(self, low: Value, high: Value) -> Value:
        return _ptx("cvt.rn.f16x2.f32 $0, $2, $1;", [jnp.int32], low, high)[0]

    def pick_bytes(self, low: Value, high: Value, selectors: Value) -> Value:
        return _ptx("prmt.b32 $0, $1, $2, $3;", [jnp.int32], low, high, selectors)[0]

    def shuffle(self, value: Value, lane: Value) -> Value:
        text = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return _ptx(text, [value.dtype], value, lane, pure=False)[0]

    def across_warp(self, operation: str, value: Value) -> Value:
        return _ptx(f"redux.sync.{operation}.s32 $0, $1, -1;", [jnp.int32], value, pure=False)[0]

    def add_product(
        self, kinds: str, sums: Sequence[Value], left: Sequence[Value], right: Sequence[Value]
    ) -> list[Value]:
        depth, kind, dtype = (16, "f32", jnp.float32) if "f" in kinds else (32, "s32", jnp.int32)
        text = (
            f"mma.sync.aligned.m16n8k{depth}.row.col.{kind}.{kinds}.{kind}"
            " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )
        return _ptx(text, [dtype] * 4, *left, *right, *sums, pure=False)
