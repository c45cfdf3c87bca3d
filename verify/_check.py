"""`check`, `op` and `implements`."""

import functools
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, Unpack, cast

import torch

from kverify._describe.calls import function_name
from kverify._describe.deferring import DEFERRING
from kverify._describe.description import Description, describe, describe_reference
from kverify._describe.settings import SettingsDict, merge
from kverify._dtypes import SWEPT, dtype_name
from kverify._findings import source_line
from kverify._report.report import Report
from kverify._report.results import CheckResult
from kverify._run.explain import error_problem
from kverify._run.options import Options, make_options
from kverify._run.runner import Progress, Runner
from kverify._sweep.case import Case
from kverify._sweep.memory import validate_case
from kverify._sweep.narrowing import validate_narrowing
from kverify.errors import DescriptionError, UsageError

F = TypeVar("F", bound=Callable[..., Any])
_SETTINGS = "__kverify_settings__"  # on a reference
REGISTRY = "__kverify_implementations__"  # in a module


@dataclass(frozen=True)
class Origin:
    """Where a check is written."""

    namespace: dict[str, Any]
    filename: str
    line: int

    def path(self) -> str:
        """From the working directory or, for an installed module, from the root of its package."""
        file, module = Path(self.filename).absolute(), str(self.namespace.get("__name__"))
        installed = {"site-packages", "dist-packages"} & set(file.parts)
        if file.is_relative_to(Path.cwd()) and not installed:
            return file.relative_to(Path.cwd()).as_posix()
        if installed or module.startswith("kverify."):
            return module.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")
        return file.as_posix()


def origin_of(frame: types.FrameType) -> Origin:
    return Origin(
        frame.f_globals, frame.f_globals.get("__file__") or frame.f_code.co_filename, frame.f_lineno
    )


class Check:
    """A kernel and its reference. pytest collects one named `test_*`, and `kverify run` any."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        given: Mapping[str, Any],
        origin: Origin,
    ) -> None:
        self._origin, self._label = origin, function_name(kernel)
        self._description: Description | DescriptionError
        try:
            self._description = describe(kernel, reference, merge(described_settings(reference), given))
            validate_narrowing(self._description.settings)
        except DescriptionError as error:
            if not DEFERRING.get():
                raise DescriptionError(*error.args) from None
            error.add_note(source_line(origin.filename, origin.line))
            self._description = error

    def run(
        self,
        *,
        profile: str = "default",
        dtype: torch.dtype | str | None = None,
        device: str | None = None,
        seed: int | None = None,
    ) -> Report:
        """Sweep every dtype of the check, or only `dtype`. The options are those of `kverify run`."""
        options = make_options(profile, () if dtype is None else (dtype,), device, seed)
        if not (dtypes := self._dtypes(options)):
            raise UsageError(f"this check does not sweep {options.dtypes[0]}: see its `dtypes`.")
        return Report(
            [self._run(self._name(), each, options) for each in dtypes], profile=profile, seed=options.seed
        )

    def __repr__(self) -> str:
        return f"<kverify check {self._name()}>"

    def _name(self) -> str:
        variables = (name for name, value in self._origin.namespace.items() if value is self)
        return f"{self._origin.path()}::{next(variables, self._label)}"

    def _dtypes(self, options: Options) -> list[str]:
        own = self._description.settings.dtypes if isinstance(self._description, Description) else SWEPT
        return [name for name in map(dtype_name, own) if name in options.dtypes or not options.dtypes]

    def _run(
        self,
        name: str,
        dtype: str,
        options: Options,
        progress: Progress | None = None,
        case: Case | None = None,
    ) -> CheckResult:
        """The sweep in one dtype, or just `case`."""
        description, blank = self._description, CheckResult(name, dtype, "error")
        if isinstance(description, DescriptionError):
            return replace(blank, problems=[error_problem(blank.title, description)])
        if description.settings.skip is not None and case is None:
            return replace(blank, status="skipped", notes=[f"skipped: {description.settings.skip}"])
        runner = Runner(name, description, getattr(torch, dtype), options, progress)
        if case is None:
            return runner.run()
        validate_case(description, case)
        return runner.replay(case)


def described_settings(reference: Callable[..., Any]) -> Mapping[str, Any]:
    """What `op` attached to a reference."""
    return getattr(reference, _SETTINGS, {})


def check(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Mapping[str, Any] | None = None,
    **settings: Unpack[SettingsDict],
) -> Check:
    """Check `kernel` against `reference`, whose parameters `args` describes unless it is a `kv.op`."""
    __tracebackhide__ = True
    return Check(kernel, reference, _given(args, settings), origin_of(sys._getframe(1)))


def op(args: Mapping[str, Any], **settings: Unpack[SettingsDict]) -> Callable[[F], F]:
    """Attach an argument description and settings to a reference, for any number of kernels."""
    if callable(args):
        raise DescriptionError("kv.op takes a description first: write @kv.op(args={...}).")
    module = sys._getframe(1).f_globals.get("__name__")

    def attach(reference: F) -> F:
        __tracebackhide__ = True
        given = merge(described_settings(reference), _given(args, settings))
        if not DEFERRING.get():  # else each of its checks reports the same error
            validate_narrowing(describe_reference(reference, given).settings)
        is_own = isinstance(reference, types.FunctionType) and reference.__module__ == module
        if not is_own or described_settings(reference):  # leave a library's function, or another op, as it is
            reference = cast(F, functools.update_wrapper(functools.partial(reference), reference))
        setattr(reference, _SETTINGS, given)
        return reference

    return attach


def implements(
    reference: Callable[..., Any], args: Mapping[str, Any] | None = None, **settings: Unpack[SettingsDict]
) -> Callable[[F], F]:
    """Enter the decorated kernel into the matrix of its module, checked against `reference`."""
    origin = origin_of(sys._getframe(1))

    def register(kernel: F) -> F:
        __tracebackhide__ = True
        origin.namespace.setdefault(REGISTRY, []).append(
            Check(kernel, reference, _given(args, settings), origin)
        )
        return kernel

    return register


def _given(args: Mapping[str, Any] | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(settings) if args is None else {"args": args, **settings}
