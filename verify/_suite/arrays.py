"""numpy's arrays in an unrounded test: like its tensors, they hold float64 and keep their own dtype."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kverify._core.patching import Patch
from kverify._torch.wide_copies import WideCopies

_NARROW = {np.dtype(np.float16): torch.float16, np.dtype(np.float32): torch.float32}


class WideArray(np.ndarray[Any, Any]):
    """Values in float64, which tests know by the narrower dtype that they would have, `nominal`."""

    nominal: np.dtype[Any] | None = None  # None in a view that holds something else

    def __array_finalize__(self, source: Any) -> None:
        self.nominal = getattr(source, "nominal", None) if super().dtype == np.float64 else None

    @property
    def dtype(self) -> Any:
        module = sys._getframe(1).f_globals.get("__name__") or ""
        is_internal = module.partition(".")[0] in ("kverify", "numpy", "torch")
        is_told = not is_internal or module.startswith("numpy.testing")
        return self.nominal if is_told and self.nominal is not None else super().dtype

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if np.dtype(dtype) not in _NARROW:
            return np.asarray(self).astype(dtype, *args, **kwargs)
        return known_as(np.asarray(self).astype(np.float64, *args, **kwargs), np.dtype(dtype))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _computed(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _computed(function, args, kwargs)


def known_as(values: Any, nominal: np.dtype[Any] | None) -> Any:
    """An array of float64 as one of a narrower dtype. Anything else is returned as it is."""
    if type(values) is not np.ndarray or values.dtype != np.float64 or nominal not in _NARROW:
        return values
    array = values.view(WideArray)
    array.nominal = nominal
    return array


def _computed(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function of numpy's in float64. Its results are known by the dtype that they would have."""
    arrays = [x for x in tree_leaves([args, kwargs]) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    dtypes = [getattr(x, "nominal", None) or x.dtype for x in arrays]
    nominal = np.result_type(*dtypes) if dtypes else None
    plain_args, plain_kwargs = tree_map_only(WideArray, np.asarray, (args, kwargs))
    if kwargs.get("dtype") is not None and (nominal := np.dtype(kwargs["dtype"])) in _NARROW:
        plain_kwargs["dtype"] = np.float64
    if any(isinstance(x, WideArray) for x in tree_leaves(plain_args)) or not arrays:
        function = getattr(function, "_implementation", function)  # they are in a container of another kind
    result = function(*plain_args, **plain_kwargs)
    if len(outs := tree_leaves(kwargs.get("out"))) == 1 and outs[0] is not None:
        return outs[0]
    return tree_map_only(np.ndarray, lambda x: known_as(x, nominal), result)


def wide_arrays(copies: WideCopies) -> list[Patch]:
    """Patches under which values stay unrounded on their way to numpy and back."""

    def numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            real = torch._C.TensorBase.numpy(tensor, force=force)
            if tensor.untyped_storage() not in copies:
                return real
            return known_as(torch._C.TensorBase.numpy(copies.view(tensor), force=force), real.dtype)

    def taking_them(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def make(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            if not isinstance(data, WideArray) or data.nominal is None or args:
                return factory(data, *args, **kwargs)
            dtype = kwargs.pop("dtype", None) or _NARROW[data.nominal]
            requires_grad = kwargs.pop("requires_grad", False)
            return factory(np.asarray(data), **kwargs).to(dtype).requires_grad_(requires_grad)

        return make

    factories = [(torch, x, taking_them(getattr(torch, x))) for x in ("as_tensor", "from_numpy", "tensor")]
    return [(torch.Tensor, "numpy", numpy), *factories]
