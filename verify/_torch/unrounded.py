"""The dispatch mode that runs each torch op of a wrapper twice: as it is, and on the float64 copies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from kverify._core.locations import Line, user_lines
from kverify._core.patching import Patch, patched
from kverify._torch.dispatch import SEQUENCES, WrapperMode, tensors_in, traits_of
from kverify._torch.dtypes import SWEPT_DTYPES, is_fp8
from kverify._torch.poison import FACTORIES
from kverify._torch.wide_copies import (
    WIDER,
    Site,
    WideCopies,
    as_written,
    flat_view,
    is_rounded,
    may_hide_rounding,
)
from kverify.errors import UnsupportedError

aten = torch.ops.aten

_FEW_CONSTANTS = 64  # elements of a `torch.tensor(...)`, past which they are data from elsewhere
# The arguments that may go into tensor cores.
_OPERANDS = {
    **dict.fromkeys(["bmm", "convolution", "dot", "mm", "mv"], (0, 1)),
    **dict.fromkeys(["addbmm", "addmm", "addmm_", "addmv", "baddbmm", "baddbmm_"], (1, 2)),
    "convolution_backward": (0, 1, 2),
}
# The draws that do not depend on a tensor's values, from which a test makes its inputs.
_INPUT_DRAWS = frozenset(
    """
    bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal normal_ rand rand_like randint
    randint_like randn randn_like random_ randperm uniform_
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)
# These round only what comes from a wider dtype.
_MOVES = frozenset(
    """
    _to_copy abs amax amin cat clamp clone constant_pad_nd copy_ embedding flip gather index index_select
    masked_fill masked_fill_ max maximum min minimum neg relu repeat roll select_backward slice_backward stack
    tril triu where
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)


@contextmanager
def without_rounding(copies: WideCopies) -> Iterator[None]:
    """In the block, torch's ops keep `copies` up to date. Raises `UnsupportedError` where they cannot."""

    def refusing(name: str) -> Patch:
        real = getattr(torch.Tensor, name)

        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.untyped_storage() in copies:
                _refuse(copies, f"it takes floats out of torch with {name}()")
            return real(tensor, *args, **kwargs)

        return torch.Tensor, name, method

    def tolist(tensor: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return torch._C.TensorBase.tolist(copies.view(tensor))

    patches = [refusing("__dlpack__"), (torch.Tensor, "tolist", tolist)]
    if copies.spans_a_test:
        patches += [(torch, name, _with_all_digits(getattr(torch, name))) for name in ("as_tensor", "tensor")]
        patches += _methods_with_all_digits()
    else:  # a test computes or compares in numpy, where a wrapper hands memory to other code
        patches.append(refusing("numpy"))
    with patched(patches), _UnroundedMode(copies):
        yield


def _with_all_digits(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`torch.tensor` or its like, whose numbers reach the float64 copy before they are rounded."""

    @wraps(factory)
    def make(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or isinstance(data, torch.Tensor):
            return factory(data, *args, **kwargs)
        if (dtype := kwargs.get("dtype")) is None and torch.get_default_dtype().itemsize == 2:
            has_floats = any(type(x) is float for x in tree_leaves(data))
            dtype = torch.get_default_dtype() if has_floats else None
        if dtype not in SWEPT_DTYPES:
            return factory(data, **kwargs)
        requires_grad = kwargs.pop("requires_grad", False)
        exact = factory(data, **kwargs | {"dtype": torch.float64})
        return exact.to(dtype).requires_grad_(requires_grad)

    return make


def _methods_with_all_digits() -> list[Patch]:
    """The same for the methods that take Python's numbers into a tensor's dtype."""
    new_tensor, set_item = torch.Tensor.new_tensor, torch.Tensor.__setitem__

    def new(tensor: torch.Tensor, data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        make = _with_all_digits(partial(new_tensor, tensor))
        return make(data, *args, **kwargs | {"dtype": kwargs.get("dtype") or tensor.dtype})

    def assign(tensor: torch.Tensor, index: Any, value: Any) -> None:
        if isinstance(value, float) and tensor.dtype in SWEPT_DTYPES:
            value = new(tensor, value)
        set_item(tensor, index, value)

    return [(torch.Tensor, "new_tensor", new), (torch.Tensor, "__setitem__", assign)]


def _refuse(copies: WideCopies, reason: str) -> NoReturn:
    copies.note_inexact(reason)  # a wrapper may catch the error
    raise UnsupportedError(reason)


class _UnroundedMode(WrapperMode):
    """Gives each float result its copy. Integers, masks and Python numbers come from the copies alone."""

    def __init__(self, copies: WideCopies) -> None:
        super().__init__()
        self.copies, self.rounding = copies, copies.rounding

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(func, OpOverload):
            _refuse(self.copies, f"it calls the higher-order op {func}")
        with torch._C.DisableTorchFunction():
            if _may_copy_or_view(func):
                with self:
                    return func.decompose(*args, **kwargs)
            traits = traits_of(func)
            self.copies.note_arguments(self._dense(tensors_in(args)))
            if traits.is_view or traits.is_inplace_view:
                return self._view(func, args, kwargs)
            if func.overloadpacket in FACTORIES and "out" not in kwargs:
                return self._allocated(func(*args, **kwargs))
            if traits.is_random and "attention" not in traits.name:
                return self._drawn(func(*args, **kwargs), is_input=traits.name in _INPUT_DRAWS)
            if (
                func is aten.copy_.default
                and _is_all_bytes(*args[:2])
                and args[1].untyped_storage() in self.copies
            ):
                self.copies.duplicate(args[1].untyped_storage(), args[0].untyped_storage())
            self.copies.hides_roundings |= "attention" in traits.name
            return self._compute(func, args, kwargs)

    def _dense(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if any(x.layout != torch.strided for x in tensors):
            _refuse(self.copies, "it uses a sparse tensor, which has no unrounded values")
        return tensors

    def _view(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        out, copies = func(*args, **kwargs), self.copies
        if func is aten.view.dtype and out.dtype != args[0].dtype and is_rounded(args[0]):
            copies.note_inexact("it reads a float's bits")
        elif func is aten.lift_fresh.default and is_rounded(out) and out.untyped_storage() not in copies:
            flat = copies.add(out)
            if len(flat) > _FEW_CONSTANTS or not out.untyped_storage().resizable():
                if may_hide_rounding(out):
                    copies.note_inexact("it takes 16-bit floats from outside torch")
            else:
                dtype, values = out.dtype.to_real(), torch._C.TensorBase.tolist(flat)
                written = [self.rounding.constant(as_written(value, dtype), dtype) for value in values]
                flat.copy_(flat.new_tensor(written))
        return out

    def _allocated(self, out: torch.Tensor) -> torch.Tensor:
        flat_view(out.untyped_storage(), torch.uint8).zero_()
        if is_rounded(out):
            self.copies.add(out).fill_(torch.nan)
        return out

    def _drawn(self, out: Any, is_input: bool) -> Any:
        self.copies.is_random = True
        for tensor in filter(is_rounded, tensors_in(out)):
            if not (is_input and self.copies.spans_a_test):
                self.copies.note_inexact("it draws random numbers")
            self.copies.add(tensor)
        return out

    def _compute(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = [x for x in tensors_in([args, list(kwargs.values())]) if is_rounded(x)]
        for tensor in given:  # before the real op writes to any
            self.copies.flat(tensor.untyped_storage(), tensor.dtype.to_real())
        written = tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in _written(func)])
        if any(is_fp8(x.dtype) for x in written):
            self.copies.note_fp8("cast")
        if written and not any(map(is_rounded, written)):
            return self._run_wide(func, args, kwargs)
        out = func(*args, **kwargs)
        results = self._dense(written or tensors_in(out))
        if any(is_fp8(x.dtype) for x in results):
            self.copies.note_fp8("cast")
        elif any(is_fp8(x.dtype) for x in tensors_in(args)):
            self.copies.note_fp8("read")
        if not any(map(is_rounded, results)):
            return self._run_wide(func, args, kwargs) if given else out
        for real, wide in zip(tensors_in(out), tensors_in(self._run_wide(func, args, kwargs)), strict=True):
            if not is_rounded(real):
                real.copy_(wide)
            elif real.untyped_storage() not in self.copies:
                self._attach(real, wide)
        if traits_of(func).name in _OPERANDS:
            halves = (x for x in results if x.dtype == torch.float16 and x.isinf().any())
            self.copies.matmul_overflowed |= any(self.copies.view(x).isfinite().all() for x in halves)
        if self.rounding.of_results:
            self._round_results(traits_of(func).name, given, results)
        return out

    def _attach(self, real: torch.Tensor, wide: torch.Tensor) -> None:
        count = real.untyped_storage().nbytes() // real.dtype.to_real().itemsize
        is_whole = wide.numel() == count and wide.dtype == torch.float64 and not wide.storage_offset()
        if is_whole and wide.stride() == real.stride():
            self.copies.add(real, wide.as_strided((count,), (1,)))
        else:
            self.copies.add(real)
            self.copies.view(real).copy_(wide)

    def _run_wide(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, wide = traits_of(func).name, list(map(self._widen, args))
        if name in ("_softmax", "_log_softmax"):
            wide[2] = False  # half_to_float
        elif name in ("nan_to_num", "nan_to_num_") and is_rounded(args[0]):  # by default, its dtype's limits
            limits = torch.finfo(args[0].dtype)
            wide += [None] * (4 - len(wide))
            wide[2:] = (
                x if x is not None else y for x, y in zip(wide[2:], (limits.max, limits.min), strict=True)
            )
        elif name in ("nextafter", "nextafter_"):
            self.copies.note_inexact("it steps from one float to the next")
        if self.rounding.of_operands:
            for index in _OPERANDS.get(name, ()):
                if args[index].dtype in SWEPT_DTYPES and args[index].itemsize == 2:
                    site = Site("operand", args[index].dtype, self._line())
                    wide[index] = self.rounding.value(wide[index], site)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return func(*wide, **{key: self._widen(value) for key, value in kwargs.items()})
        finally:
            torch.set_default_dtype(default)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.copies.view(value)
        if isinstance(value, float):
            return self.rounding.constant(value, torch.float32)
        if isinstance(value, torch.dtype):
            return WIDER.get(value, value)
        return [self._widen(item) for item in value] if isinstance(value, SEQUENCES) else value

    def _round_results(self, name: str, given: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        line = self._line()
        for real in results:
            is_moved = name in _MOVES and given and all(_fits(x.dtype, real.dtype) for x in given)
            if real.dtype in SWEPT_DTYPES and not is_moved:
                wide = self.copies.view(real)
                wide.copy_(self.rounding.value(wide, Site("result", real.dtype, line)))

    def _line(self) -> Line | None:
        """The user's line that calls this op or, in autograd's own backward pass, the op that it is for."""
        if not self.rounding.of_results:
            return None
        if lines := user_lines():
            self.copies.lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, lines[0])
            return lines[0]
        node = torch._C._current_autograd_node()
        return None if node is None else self.copies.lines.get(node._sequence_nr())


@cache
def _may_copy_or_view(func: OpOverload) -> bool:
    """As `to` and `reshape` do. Autograd splits those up, unless it is off, as in inference mode."""
    return func.is_view and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _is_all_bytes(*tensors: Any) -> bool:
    return all(
        isinstance(x, torch.Tensor)
        and x.dtype == torch.uint8
        and x.shape == (tensors[0].untyped_storage().nbytes(),)
        for x in tensors
    )


def _fits(source: torch.dtype, target: torch.dtype) -> bool:
    return source == target or source.itemsize < target.itemsize


@cache
def _written(func: OpOverload) -> list[tuple[int, str]]:
    """The position and the name of each argument that an op writes to."""
    arguments = enumerate(func._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]
