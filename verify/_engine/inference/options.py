"""Finds other values for the arguments that are no tensors, since a kernel may ignore one."""

import enum
import inspect
import math
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kverify._describe.signatures import BY_NAME, POSITIONAL, defaults_of, parameters
from kverify._engine.inference.probes import Probe, Prober, Trial

# Words that a reference may pass on to torch, for a loss's reduction and for gelu.
_TORCH_WORDS = ("mean", "sum", "none", "tanh")
_NO_WORD = "?"
_FEW = 4  # items of a tuple whose floats are each changed, as an optimiser's betas are


def _halved(value: float) -> float:
    return value / 2 or 0.25  # either stays within a domain such as a probability's


@dataclass(frozen=True)
class OptionSearch:
    """Infers the choices of one option, with `probe` as the call in which it is changed."""

    prober: Prober
    probe: Probe
    kernel: Callable[..., Any]
    name: str

    def run(self) -> list[Any]:
        """The example's value, and then the others that the reference takes."""
        choices = [value := self.prober.examples.arguments[self.name]]
        for other in self._candidates(value):
            if other not in choices and self._with(other).is_finite:
                choices.append(other)
        return choices

    def _with(self, value: Any) -> Trial:
        return self.prober.run(replace(self.probe, options={self.name: value}))

    def _candidates(self, value: Any) -> Iterator[Any]:
        if isinstance(value, bool):
            yield not value
        elif isinstance(value, enum.Enum):
            yield from type(value)
        elif isinstance(value, int):
            yield from self._other_int(value)
        elif type(value) in (tuple, list) and len(value) <= _FEW:
            for i, item in enumerate(value):
                if isinstance(item, float) and math.isfinite(item):
                    yield type(value)([*value[:i], _halved(item), *value[i + 1 :]])
        elif isinstance(value, float | str):
            if isinstance(value, str):
                yield from self._words()
            elif math.isfinite(value):
                yield _halved(value)
            default = defaults_of(self.prober.reference).get(self.name, value)
            if (
                type(default) is type(value)
                or default is defaults_of(self.kernel).get(self.name, ...) is None
            ):
                yield default

    def _other_int(self, value: int) -> Iterator[int]:
        """One that changes the result. Any other, such as a tile's size, is the kernel's to choose."""
        own = self._with(value)
        for other in (value + 1, value - 1, 2 * value, value // 2):
            if (trial := self._with(other)).is_finite and trial.results and not trial.equals(own):
                yield other
                return

    def _words(self) -> Iterator[str]:
        """Those of a `Literal`, or else those in the reference's code that it tells from any other word."""
        reference = self.prober.reference
        parameter = parameters(reference, *POSITIONAL, *BY_NAME).get(self.name)
        if parameter is not None and typing.get_origin(parameter.annotation) is typing.Literal:
            yield from typing.get_args(parameter.annotation)
            return
        code = getattr(inspect.unwrap(getattr(reference, "forward", reference)), "__code__", None)
        constants = [
            x for each in getattr(code, "co_consts", ()) for x in (each if type(each) is tuple else [each])
        ]
        unknown = self._with(_NO_WORD)
        for word in dict.fromkeys(
            x for x in (*constants, *_TORCH_WORDS) if type(x) is str and x.isidentifier()
        ):
            if not unknown.taken or ((trial := self._with(word)).results and not trial.equals(unknown)):
                yield word
