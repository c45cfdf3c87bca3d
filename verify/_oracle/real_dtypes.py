"""Shows a reference the dtypes that its tensors would really have, though they are all float64.

It is for a reference that asserts a dtype, asks `torch.finfo` about one, or reads a float's bits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce
from traceback import walk_tb
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from kverify._core.patching import patched
from kverify._torch.dispatch import TORCH_NAMESPACES, tensors_in
from kverify._torch.dtypes import SWEPT_DTYPES
from kverify.errors import OracleError

_CASTS: dict[Any, torch.dtype] = {
    torch.Tensor.half: torch.float16,
    torch.Tensor.bfloat16: torch.bfloat16,
    torch.Tensor.float: torch.float32,
    torch.Tensor.double: torch.float64,
}


class NeedsRealDtypes(OracleError):
    """The reference did something whose result depends on a tensor's real dtype."""


@contextmanager
def watching_finfo(has_read_dtype: Callable[[], bool]) -> Iterator[None]:
    """Raise `NeedsRealDtypes` if the limits of float64 are asked for, once a tensor's dtype has been read.

    No mode sees what a custom op reads, so any error from inside one may have that cause too.
    """
    real = torch.finfo

    def finfo(*args: Any, **kwargs: Any) -> torch.finfo:
        if args == (torch.float64,) and has_read_dtype():
            raise NeedsRealDtypes("the reference asks for the limits of a dtype.")
        return real(*args, **kwargs)

    with patched([(torch, "finfo", finfo)]):
        try:
            yield
        except Exception as error:
            if any(_is_custom(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__)):
                raise NeedsRealDtypes(f"the reference raised {type(error).__name__}: {error}") from error
            raise


def _is_custom(func: Any) -> TypeGuard[OpOverload]:
    return isinstance(func, OpOverload) and func.namespace not in TORCH_NAMESPACES


def _body_of(func: Any, tensors: list[torch.Tensor]) -> Callable[..., Any] | None:
    """A custom op's body, to run under the modes. None if that would skip a backward that it needs."""
    if isinstance(func, OpOverloadPacket) and func.overloads() == ["default"]:
        func = func.default
    if not _is_custom(func) or not tensors or any(x.requires_grad for x in tensors):
        return None
    backend = torch._C.DispatchKey.CPU if tensors[0].is_cpu else torch._C.DispatchKey.CUDA
    return partial(func.redispatch, torch._C.DispatchKeySet(backend))


def is_dtype_getter(func: Any) -> bool:
    return getattr(func, "__self__", None) is torch._C.TensorBase.dtype


class RealDtypes(TorchFunctionMode):
    """Follows each storage's real dtype. In the context `unwidened`, casts give the dtype that they name."""

    def __init__(self, unwidened: Callable[[], AbstractContextManager[object]]) -> None:
        super().__init__()
        self.unwidened = unwidened
        self._real: WeakKeyDictionary[torch.UntypedStorage, torch.dtype] = WeakKeyDictionary()
        self._read: set[torch.dtype] = set()  # the 16-bit dtypes that it has been shown

    def note(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        if tensor.dtype == torch.float64:
            self._real[tensor.untyped_storage()] = dtype

    def of(self, tensor: torch.Tensor) -> torch.dtype:
        if tensor.dtype != torch.float64:
            return tensor.dtype
        return self._real.get(tensor.untyped_storage(), torch.float32)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dtype_getter(func):
            func(*args)  # the modes below take note of it too
            self._read |= {self.of(args[0])} & {torch.float16, torch.bfloat16}
            return self.of(args[0])
        if func is torch.Tensor.element_size:
            return self.of(args[0]).itemsize
        tensors = tensors_in([args, list(kwargs.values())])
        if body := _body_of(func, tensors):
            with self:
                return body(*args, **kwargs)
        named = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)), None)
        if func is torch.Tensor.view and named is not None:
            return self._view(args[0], named)
        real = named or _CASTS.get(func) or self._promoted(func, tensors)
        # `.to(x.dtype)` allows no rounding of its own, with this mode or without it.
        out = func(*map(self._as_read, args), **{key: self._as_read(x) for key, x in kwargs.items()})
        if (
            func in (*_CASTS, torch.Tensor.to, torch.Tensor.type_as)
            and out is args[0]
            and real != self.of(out)
        ):
            out = out.clone()
        for tensor in tensors_in(out):
            if tensor.dtype == torch.float64 and tensor.untyped_storage() not in self._real:
                self.note(tensor, real)
        return out

    def _as_read(self, value: Any) -> Any:
        return torch.float64 if isinstance(value, torch.dtype) and value in self._read else value

    def _promoted(self, func: Any, tensors: list[torch.Tensor]) -> torch.dtype:
        """As in torch, a 0-d tensor promotes none that has axes."""
        tensors = tensors[1:] if func in (torch.Tensor.to, torch.Tensor.type_as) and tensors[1:] else tensors
        floats = [x for x in tensors if self.of(x) in (*SWEPT_DTYPES, torch.float64)]
        dtypes = [self.of(x) for x in [x for x in floats if x.ndim] or floats]
        return reduce(torch.promote_types, dtypes) if dtypes else torch.float32

    def _view(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if dtype == self.of(tensor):
            return tensor
        with self.unwidened():
            out = tensor.to(self.of(tensor)).view(dtype)
            out = out.double() if dtype in SWEPT_DTYPES else out
        self.note(out, dtype)
        return out
