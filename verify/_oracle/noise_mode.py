"""Draws noise samples: runs a reference once, and applies each op to a batch of noisy copies as well."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from kverify._oracle.as_written import AsWritten
from kverify._oracle.batching import OpCall, is_inexact
from kverify._oracle.canonical import OTHER, Step, Term, canonical, term_of
from kverify._oracle.decompositions import composite, decomposition
from kverify._oracle.float64 import Float64Mode
from kverify._oracle.idioms.idiom import Idiom
from kverify._oracle.idioms.table import IDIOMS
from kverify._oracle.policy import PrecisionPolicy
from kverify._oracle.rounding import Noise
from kverify._oracle.rules import NoiseRules, Samples
from kverify._oracle.shadows import Shadow, Shadows
from kverify._oracle.supported_ops import KINDS, OF_MODULUS, OpKind
from kverify._torch.dispatch import tensors_in, traits_of
from kverify._torch.dtypes import SWEPT_DTYPES
from kverify.errors import OracleError

aten = torch.ops.aten


class NoiseMode(Float64Mode):
    """Gives each op's results noise samples. The reference sees exact values, so it branches the same."""

    def __init__(
        self,
        policy: PrecisionPolicy,
        samples: int,
        seed: int,
        device: torch.device,
        for_gradients: bool = True,
    ) -> None:
        super().__init__(device)
        self.shadows = Shadows(samples)
        self.rules = NoiseRules(policy, noise := Noise(samples, seed, device), self.shadows)
        self.idioms = [idiom(policy, noise, self.shadows, for_gradients) for idiom in IDIOMS]
        self.policy = policy
        self._decomposing: set[OpOverload] = set()  # the ops whose decompositions are running

    @property
    def fired(self) -> frozenset[str]:
        """The names of the idioms that have changed a sample so far."""
        return frozenset(idiom.name for idiom in self.idioms if idiom.has_fired)

    def rewriting(self) -> AbstractContextManager[object]:
        narrow = self.policy.constants
        return AsWritten(self.shadows, narrow) if self.policy.as_written and narrow else super().rewriting()

    def deviations(self, tensors: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
        """Each tensor's samples, minus its exact value."""
        exact = {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}
        return {
            name: (self.shadows.read(x).double() - x.double()).expand(self.shadows.count, *x.shape)
            for name, x in exact.items()
        }

    def round_stored(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        """Round an output as it is stored, for the backward pass that reads it again."""
        if self.shadows.is_noisy(tensor) and is_inexact(tensor):
            rounded = self.rules.noise.round(self.shadows.read(tensor), self.policy.format_of(dtype))
            self.shadows.write(tensor, rounded)

    def apply(
        self, func: OpOverload, args: list[Any], kwargs: dict[str, Any], asked: torch.dtype | None
    ) -> Any:
        traits = traits_of(func)
        name, kind = traits.name, KINDS.get(traits.name) if traits.is_aten else None
        if kind is None and (steps := composite(func)) is not None:
            with self:
                return steps(*args, **kwargs)
        if traits.is_view or traits.is_inplace_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        if func is aten.copy_.default:
            return self._copy(args[0], args[1])
        if traits.is_mutable and (name.endswith("_") or "out" in kwargs):
            return self._mutate(name, args, kwargs)
        # Batch norm writes to its running statistics undeclared. Only its decomposition is to, with noise.
        own = list(args)
        if name in ("native_batch_norm", "_native_batch_norm_legit"):
            own[3:5] = [x.clone() if isinstance(x, torch.Tensor) else x for x in args[3:5]]
        out = func(*own, **kwargs)
        if kind is OpKind.CONSTANT:
            if self.policy.as_written and isinstance(out, torch.Tensor) and out.is_floating_point():
                like = [x for x in args[:1] if isinstance(x, torch.Tensor) and asked is None]
                if asked == torch.float32 or any(self.shadows.of(x).wide for x in like):
                    self.shadows.edit(out).wide = True
            return out
        inputs, results = tensors_in([args, list(kwargs.values())]), tensors_in(out)
        given = list(map(self.shadows.of, inputs))
        noisy = any(shadow.samples is not None for shadow in given)
        if not any(map(_is_float, results)):
            if not noisy:
                return out
            if kind not in (OpKind.STEP, OpKind.EQUAL):  # integers are computed exactly, from noisy values
                kind = OpKind.SELECT if traits.is_pointwise else OpKind.MOVE
        elif name in OF_MODULUS and inputs[0].is_complex():
            kind = OpKind.FUNCTION
        # torch decomposes some special functions into a primitive that calls them again.
        if kind is None and func not in self._decomposing and (decompose := decomposition(func)) is not None:
            self._decomposing.add(func)
            try:
                self._run_decomposition(decompose, args, kwargs, results)
            finally:
                self._decomposing.remove(func)
            if self.policy.as_written and not self._decomposing:
                self._round_fused(name, results, given)
            return out
        if kind is None and not traits.is_pointwise:
            raise OracleError(
                f"the reference calls {func}, whose rounding kverify cannot model. "
                "Write that step with simpler ops, or set atol and rtol by hand."
            )
        narrow, wide = self._result_width(inputs, given, asked)
        depth = max((shadow.depth for shadow in given), default=0) + int(self.rules.deepens(kind))
        rounds = narrow and not (self.policy.as_written and self._decomposing)
        op = OpCall(func, name, args, kwargs, results, rounds, noisy, asked)
        drawn, term = self._draw(kind or OpKind.FUNCTION, op)
        for tensor, samples in zip(results, drawn, strict=True):
            if samples is not None:
                self.shadows.attach(tensor, samples)
            if narrow or wide or depth or term is not OTHER:
                shadow = self.shadows.edit(tensor)
                shadow.narrow, shadow.wide, shadow.depth = narrow, wide and _is_float(tensor), depth
                shadow.term = term
        return out

    def _draw(self, kind: OpKind, op: OpCall) -> tuple[Samples, Term]:
        """The samples of an op's results by its rule and the idioms that match it, and their form."""
        if not (op.results and op.results[0].numel() and is_inexact(op.results[0])):
            return self.rules.apply(kind, op), OTHER
        step = self._step(kind, op)
        if not (matching := [idiom for idiom in self.idioms if idiom.matches(step)]):
            return self.rules.apply(kind, op), term_of(step)
        (samples,) = self.rules.apply(kind, replace(op, special=partial(self._argument, matching, step)))
        for idiom in matching:
            samples = samples if samples is None else idiom.result(step, samples)
        return [samples], term_of(step)

    def _step(self, kind: OpKind, op: OpCall) -> Step:
        name, args = op.name, tuple(op.args)
        if kind in (OpKind.MOVE, OpKind.SELECT) and name != "neg":
            name, args = "move", tuple(tensors_in(args))
        elif op.kwargs.get("rounding_mode") or op.kwargs.get("alpha", 1) != 1:
            name = "other"
        terms = tuple(self.shadows.of(x).term if isinstance(x, torch.Tensor) else OTHER for x in args)
        return canonical(Step(name, args, terms, op.results[0], self.rules.backward))

    def _argument(self, idioms: list[Idiom], step: Step, tensor: torch.Tensor) -> torch.Tensor | None:
        found = (idiom.argument(step, tensor, self.shadows.read(tensor)) for idiom in idioms)
        return next((samples for samples in found if samples is not None), None)

    def _result_width(
        self, inputs: list[torch.Tensor], given: list[Shadow], asked: torch.dtype | None
    ) -> tuple[bool, bool]:
        """Whether a result is narrow, and whether it is wide. As in torch, a 0-d tensor promotes none."""
        narrow = any(shadow.narrow for shadow in given)
        if not self.policy.as_written:
            return narrow, False
        if asked in SWEPT_DTYPES:
            return asked != torch.float32, asked == torch.float32
        floats = [(x.ndim > 0, shadow) for x, shadow in zip(inputs, given, strict=True) if is_inexact(x)]
        has_axes = any(ranked and (shadow.narrow or shadow.wide) for ranked, shadow in floats)
        wide = any(shadow.wide and ranked == has_axes for ranked, shadow in floats)
        return narrow and not wide, wide

    def _round_fused(self, name: str, results: list[torch.Tensor], given: list[Shadow]) -> None:
        """Round the results of one of torch's fused ops, once. A norm's saved statistics stay in fp32."""
        narrow = any(shadow.narrow for shadow in given)
        for index, tensor in enumerate(filter(is_inexact, results)):
            shadow, is_statistic = self.shadows.edit(tensor), index > 0 and name.endswith("_norm")
            shadow.narrow = narrow and not is_statistic
            shadow.wide = not narrow and any(each.wide for each in given)
            if shadow.narrow and tensor.numel():
                self.shadows.write(
                    tensor, self.rules.noise.round(self.shadows.read(tensor), self.policy.inner)
                )

    def _run_decomposition(
        self,
        decompose: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
        results: list[torch.Tensor],
    ) -> None:
        """Give the op's own results the noise of its decomposition, whose strides may differ.

        So may its values, in a corner of the op's definition. That is no noise, and gives no tolerance.
        """
        with self:
            parts = tensors_in(decompose(*args, **kwargs))
        for tensor, part in zip(results, parts, strict=False):
            shadow, source = self.shadows.edit(tensor), self.shadows.of(part)
            shadow.narrow, shadow.depth, shadow.term = source.narrow, source.depth, source.term
            if self.shadows.is_noisy(part) and part.numel() == tensor.numel():
                samples = self.shadows.read(part).reshape(self.shadows.count, *tensor.shape)
                if tensor.is_floating_point():
                    samples = samples + (tensor - part.reshape(tensor.shape)).nan_to_num_(0, 0, 0)
                self.shadows.attach(tensor, samples.to(tensor.dtype, copy=not tensor.is_floating_point()))

    def _mutate(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Run an in-place op, or one with `out=`, as its functional form and a copy."""
        given = kwargs.pop("out", None)
        functional = name
        if given is None:  # `__iand__` becomes `__and__`, and `add_` becomes `add`
            functional = name.replace("__i", "__") if name.startswith("__") else name[:-1]
        if not hasattr(aten, functional):
            raise OracleError(f"the reference calls aten.{name}, whose rounding kverify cannot model.")
        with self:
            result = getattr(aten, functional)(*args, **kwargs)
        return self._copy(args[0] if given is None else given.resize_(result.shape), result)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        shadows = self.shadows
        shadow, copied = shadows.edit(target), shadows.of(source)
        if is_inexact(source) and not is_inexact(target):  # it quantises, as a cast does
            with self:
                source = source.to(target.dtype)
            copied = shadows.of(source)
        if target.is_complex() and not shadow.narrow:  # a new complex tensor has fp32 parts, at the least
            shadow.wide |= copied.wide
        is_cast = copied.wide and is_inexact(target) and not shadow.wide
        if is_cast or shadows.is_noisy(source) or shadows.is_noisy(target):
            samples = shadows.read(source.expand(target.shape))
            shadows.write(
                target, self.rules.noise.round(samples, self.policy.inner) if is_cast else samples.clone()
            )
        shadow.narrow = not shadow.wide and (shadow.narrow or copied.narrow or is_cast)
        shadow.depth = max(shadow.depth, copied.depth)
        shadow.term = copied.term
        return target.copy_(source)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
