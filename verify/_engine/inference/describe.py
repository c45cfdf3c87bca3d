"""Describes a check from its examples. What the user has described or set wins over what is inferred."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kverify._core.names import LEADING, covers
from kverify._describe.arguments import Argument, read_argument
from kverify._describe.calls import require_function, required_names
from kverify._describe.constructors import constructor_of
from kverify._describe.description import Description, describe
from kverify._describe.inferred import EXAMPLE, Inferred
from kverify._describe.inheritance import merge_settings
from kverify._describe.shapes import parse_shape
from kverify._describe.signatures import defaults_of, takes
from kverify._describe.specs import Chosen, CuSeqlens, Dim, Example, Index, Lengths, Tensor
from kverify._engine.inference.dims import infer_dims, spread
from kverify._engine.inference.examples import INT, Axis, Examples, read_examples
from kverify._engine.inference.floats import infer_domains, infer_dtypes, looks_restricted
from kverify._engine.inference.integers import IntegerSearch
from kverify._engine.inference.options import OptionSearch
from kverify._engine.inference.own_shapes import name_dims
from kverify._engine.inference.probes import Probe, Prober
from kverify._engine.inference.source import (
    dict_source,
    literal,
    read_settings_source,
    spec_source,
    tree_source,
)
from kverify._torch.devices import one_thread
from kverify._torch.dtypes import SWEPT_DTYPES, dtype_name
from kverify._torch.global_state import keeping_random_states, uncompiled
from kverify._torch.modules import module_class
from kverify._torch.trees import leaves
from kverify.errors import DescriptionError


def describe_like(
    kernel: Callable[..., Any], reference: Callable[..., Any], like: Any, given: Mapping[str, Any]
) -> Description:
    """Validate a check, as `describe` does, after inferring from `like` what `given` leaves open."""
    require_function("kernel", kernel)
    require_function("reference", reference)
    described = given.get("args") or {}
    if not isinstance(described, Mapping):
        return describe(kernel, reference, given)  # which says what is wrong
    own = {name: read_argument(name, value) for name, value in described.items()}
    options = {
        name: None if isinstance(each.spec, Chosen) else each.option(0)
        for name, each in own.items()
        if not each.is_tensor
    }
    with (
        keeping_random_states(),
        torch.inference_mode(False),
        warnings.catch_warnings(action="ignore"),
        uncompiled(),
        one_thread(),
    ):
        examples = read_examples(like, kernel, reference, options)
        if examples.arguments.keys() <= own.keys():
            return _with(
                describe(kernel, reference, given), Inferred("nothing, since `args` has every argument")
            )
        inference = _Inference(kernel, Prober(reference, examples), own, given)
        settings = inference.settings()

    def described_by(settings: Mapping[str, str]) -> tuple[str, Description]:
        text = ", ".join(f"{name}={source}" for name, source in settings.items())
        try:
            return text, describe(kernel, reference, merge_settings(read_settings_source(text, like), given))
        except DescriptionError as error:
            raise DescriptionError(f"{error}\nInferred from `like`: {text}") from None

    text, description = described_by(settings)
    if (sizes := inference.example_sizes(description.dims)) is not None:
        text, description = described_by({**settings, "examples": dict_source({EXAMPLE: spec_source(sizes)})})
    asked = {f"grad.{name}": x.requires_grad for name, x in examples.tensors.items() if name not in own}
    needs_all = "grad" in given or description.settings.grad_order > 1
    unasked = frozenset(name for name, is_asked in asked.items() if not is_asked and not needs_all)
    asks_any = any(each.requires_grad for each in examples.tensors.values())
    return _with(description, Inferred(text, tuple(inference.doubts), unasked, asks_any))


def _with(description: Description, inferred: Inferred) -> Description:
    return replace(description, pair=replace(description.pair, inferred=inferred))


class _Inference:
    """Infers one check's settings, as Python text, and collects what it could not tell."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        prober: Prober,
        own: Mapping[str, Argument],
        given: Mapping[str, Any],
    ) -> None:
        self.kernel, self.prober, self.own, self.given = kernel, prober, own, given
        self.examples: Examples = prober.examples
        self.dims = infer_dims(prober)
        self.spreads = [spread(prober, self.dims), spread(prober, self.dims, least=5)]
        self.probe = Probe(self.dims.at(self.spreads[0]))
        self.domains = infer_domains(prober, self.probe)
        self.naming = name_dims(self.dims, self.examples, own, dict(self._bounds()))
        values = [prober.reference, *leaves(self.examples.arguments, "").values()]
        self.has_modules = any(isinstance(x, nn.Module) or module_class(x) for x in values)
        self.dtypes = infer_dtypes(prober, self.probe, self.has_modules)
        self.doubts = list(self.dims.doubts)
        self._shaped: set[str] = {dim for each in own.values() for dim in each.dims}  # dims that a spec names
        self._built: set[str] = set()  # dims that a function asks for
        self._unrestricted: list[str] = []  # tensors whose examples have one sign
        self._constant = list(self._left_at_defaults())  # options that have one value

    def settings(self) -> dict[str, str]:
        names = [name for name in self.examples.arguments if name not in self.own]
        args = {name: source for name in names if (source := self._argument(name)) is not None}
        found = {"args": dict_source(args)}
        rules = {self.naming.size(name): rule for name, rule in self.dims.rules.items()}
        dims = {
            name: spec_source(rule)
            for name, rule in rules.items()
            if name in (self._shaped if rule != Dim() else ()) or name in self._built - self._shaped
        }
        if dims:
            found["dims"] = dict_source(dims)
        if self.dtypes.swept != SWEPT_DTYPES and "dtypes" not in self.given:
            found["dtypes"] = repr(list(map(dtype_name, self.dtypes.swept)))
            self.doubts += self.dtypes.doubts
        trial = self.prober.run(replace(self.probe, with_gradients=True))
        if not trial.taken:  # autograd may forbid what it does
            trial = replace(self.prober.run(self.probe), is_differentiable=True)
        if written := [name for name in trial.results or () if name in self.examples.tensors]:
            own = self.given.get("inplace", ())
            lists = [name for name, each in self.own.items() if each.length]
            written = [next((x for x in lists if covers(x, name)), name) for name in written]
            found |= {} if own else {"inplace": repr(list(dict.fromkeys(written)))}
        has_gradients = trial.is_differentiable or self.has_modules or self.given.get("reference_backward")
        if not has_gradients and "grad" not in self.given:
            found["grad"] = "False"
        self.doubts += self._other_doubts()
        return found

    def example_sizes(self, dims: list[str]) -> Example | None:
        """The examples' sizes, if they give one to each of the check's dims."""
        if (solved := self.dims.solve(self.examples.sizes)) is None:
            return None
        sizes: dict[str, Any] = {self.naming.size(name): size for name, size in solved.items()}
        if len(set(sizes.values())) < len(set(solved.values())):  # the user has tied what the examples do not
            return None
        sizes = {name: self.examples.arguments[name] for name in self.examples.for_constructor} | sizes
        sizes[LEADING] = tuple(parse_shape(text).evaluate(solved)[0] for text in self.naming.leading)
        return Example({name: sizes[name] for name in dims}) if dims and sizes.keys() >= set(dims) else None

    def _argument(self, name: str) -> str | None:
        value = self.examples.arguments[name]
        if isinstance(value, torch.Tensor):
            return spec_source(self._tensor(name))
        key = self.examples.keys[name]
        itself = "like" if key is None else f"like[{key!r}]"
        parts = leaves(value, name)
        sizes = {axis: text for axis, text in self.dims.sizes.items() if axis.name in parts}
        if self.naming.size(sizes.get(Axis(name, INT), "")) == name:  # a constructor takes this dim
            self._shaped.add(name)
            return None
        if self._is_free_width(name):
            return None
        if parts.keys() & self.examples.tensors.keys() or not all(map(str.isdigit, sizes.values())):
            return self._function(name, value)
        if isinstance(value, nn.Module):
            return itself
        is_passed = takes(self.kernel, name) or name not in defaults_of(self.prober.reference)
        choices = OptionSearch(self.prober, self.probe, self.kernel, name).run() if is_passed else [value]
        if len(choices) == 1 and isinstance(value, bool | int | float | str | tuple | list | None):
            self._constant.append(name)
        sources = [
            literal(each) or (itself if each is value else f"type({itself})[{each.name!r}]")
            for each in choices
        ]
        return f"[{', '.join(sources)}]"

    def _is_free_width(self, name: str) -> bool:
        """Whether it is an int that a constructor requires, and takes at any size: a dim of its own."""
        axis, reference = Axis(name, INT), self.prober.reference
        if name not in self.examples.for_constructor or not self.dims.sizes.get(axis, "").isdigit():
            return False
        is_required = name in required_names(constructor_of(reference))
        return is_required and all(self.prober.takes({**self.probe.sizes, axis: n}) for n in (1, 7, 37))

    def _tensor(self, name: str) -> Tensor | Index | Lengths | CuSeqlens:
        sample, size = self.examples.tensors[name], self.naming.size
        spec: Tensor | Index | Lengths | CuSeqlens
        if sample.is_integer:
            spec, doubts = IntegerSearch(self.prober, self.dims, self.spreads, self.kernel, name).run()
            self.doubts += doubts
        elif sample.dtype == torch.bool:
            spec = Tensor("", dtype=torch.bool)
        else:
            spec = self.domains[name]
            if spec == Tensor("") and looks_restricted(sample):
                self._unrestricted.append(name)
            spec = replace(spec, dtype=None if name in self.dtypes.tensors else sample.dtype)
        shape = self.naming.shape(self.examples.axes_of(name))
        match spec:
            case CuSeqlens():
                spec = replace(spec, segments=size(spec.segments), total=size(spec.total))
            case Index():
                spec = replace(spec, shape=shape, below=size(spec.below))
            case Lengths():
                spec = replace(spec, shape=shape, at_most=size(spec.at_most))
            case Tensor():
                spec = replace(spec, shape=shape)
        self._shaped.update(read_argument(name, spec).dims)
        may_be_none = all(defaults_of(f).get(name, ...) is None for f in (self.kernel, self.prober.reference))
        if may_be_none and self.prober.run(replace(self.probe, options={name: None})).taken:
            return replace(spec, optional=True)
        return spec

    def _function(self, name: str, tree: Any) -> str:
        """A function that builds an argument which holds tensors, or ints that follow a dim."""
        dims: dict[str, None] = {}

        def size(axis: Axis) -> str:
            text = self.naming.size(self.dims.sizes[axis])
            dims.update(dict.fromkeys(parse_shape(text).dims))
            return text.replace("//", "/").replace("/", "//")

        def leaf(path: str, value: Any) -> str:
            sample = self.examples.tensors.get(path)
            if sample is not None and sample.dtype in SWEPT_DTYPES:
                return f"torch.randn([{', '.join(map(size, self.examples.axes_of(path)))}])"
            if (
                source := size(Axis(path, INT)) if Axis(path, INT) in self.dims.sizes else literal(value)
            ) is None:
                raise DescriptionError(f"nothing can be inferred for {path}. Describe {name} in `args`.")
            return source

        body = tree_source(tree, name, leaf)
        self._built.update(dims)
        if leaves(tree, name).keys() & self.examples.tensors.keys():
            self.doubts.append(
                f"what {name} may hold: it always has as many tensors, with unit-normal values, unless "
                "`args` describes it as a kv.TensorList"
            )
        return f"lambda {', '.join(dims)}: {body}".replace("lambda :", "lambda:")

    def _bounds(self) -> Iterator[tuple[str, str]]:
        """The bounds of the integer tensors that the user has described, which may name a dim."""
        for name, sample in self.examples.tensors.items():
            if sample.is_integer and name in self.own and self.own[name].bound is not None:
                spec, _ = IntegerSearch(self.prober, self.dims, self.spreads, self.kernel, name).run()
                if (bound := read_argument(name, spec).bound) is not None:
                    yield name, bound.text

    def _left_at_defaults(self) -> Iterator[str]:
        for name in defaults_of(self.prober.reference):
            if name not in self.examples.arguments and name not in self.own:
                yield name

    def _other_doubts(self) -> Iterator[str]:
        equal: dict[int, dict[str, None]] = {}
        for axis, text in self.dims.sizes.items():
            if axis.place != INT and (dim := self.naming.size(text)).isidentifier():
                equal.setdefault(self.examples.sizes[axis], {})[dim] = None
        if apart := [" = ".join(names) for names in equal.values() if len(names) > 1]:
            ties = " and ".join(apart)
            yield f"whether the kernel needs {ties}, as in the examples: the reference does not"
        if self._unrestricted:
            names = ", ".join(self._unrestricted)
            yield f"whether {names} must keep the one sign that the examples have: both are swept"
        if self._constant:
            yield f"what else {', '.join(self._constant)} may be: only one value is tried"
