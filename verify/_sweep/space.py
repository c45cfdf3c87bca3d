"""The factors of a sweep, their levels, and the case that a choice of levels stands for."""

import copy
import itertools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from kverify._core.names import LEADING, UPSTREAM
from kverify._describe.arguments import SCALAR_STEPS
from kverify._describe.description import Description
from kverify._describe.domains import Domain
from kverify._describe.settings import ALL_TENSORS
from kverify._describe.specs import Scalar
from kverify._inputs.build import meets_condition
from kverify._inputs.case import Case
from kverify._inputs.layouts import CONTIGUOUS, STRIDED
from kverify._inputs.values import NON_FINITE, NORMAL, PATTERNS
from kverify._sweep.profiles import Profile
from kverify._sweep.restrictions import allowed_integer_patterns, allowed_layouts, allowed_patterns


class Factor(NamedTuple):
    """One thing that a sweep varies over its levels, such as a dim's size class or a tensor's layout."""

    # dim, leading, layout, option, values (the float pattern), focus (the tensor that gets that pattern),
    # or integers (an integer tensor's pattern)
    kind: str
    name: str = ""


T = TypeVar("T")
Level = str | int
FactorLevel = tuple[Factor, Level]
LevelRow = Mapping[Factor, Level]
VALUES, FOCUS, RANK = Factor("values"), Factor("focus"), Factor("leading")

SIZE_CLASSES: dict[str, Sequence[int]] = {
    "round": (64, 32, 128, 16, 256, 96),
    "ragged": (33, 67, 17, 100, 129, 47, 65, 31, 127, 72, 63),
    "one": (1,),
    "two": (2,),
    "small": (3, 5, 7, 4, 8, 13, 6),
    "wide": (257, 515, 300, 512, 769, 1000, 1024),
    "long": (4099, 2053, 8209, 4096),
    "longest": (20011, 16411, 32767, 24576),
    "past 2^15": (32771, 49153),
    "past 2^16": (65543, 70001),
    "empty": (0,),
}
# A case has at most one dim of these classes, and its other dims are small.
EXCLUSIVE = ("long", "longest", "past 2^15", "past 2^16", "empty")
_LIST_CLASSES = ("small", "one", "two")  # of a list's length. Longer lists have a few cases of their own
_SHORT_LIST = 7
_EXTREME = ("past 2^15", "past 2^16", "empty")
_MOST_NEIGHBOURS = 2000  # of a case, among which one that meets the condition is looked for


class Space:
    """The factors of one check's sweep, with their levels. The first level of each factor is its plainest."""

    def __init__(self, description: Description, profile: Profile) -> None:
        self.description, self.profile = description, profile
        self.domains = dict(description.domains)
        if description.leading == ():
            self.domains[LEADING] = Domain()
        shapes = [argument.shape for argument in description.arguments.values() if argument.shape]
        self.innermost = {name for shape in shapes for name in shape.innermost}
        self.lengths = description.lengths
        self.inner = [name for name in self.domains if name in self.innermost]
        self.outer = [name for name in self.domains if name not in self.innermost]
        self.classes = {name: self._size_classes(name) for name in self.domains}
        self.layouts = allowed_layouts(description)
        self.patterns = allowed_patterns(description, profile)
        self.integers = allowed_integer_patterns(description)
        self.allowed_values = self.patterns | self.integers
        self.factors = self._factors()
        self.listed = {  # the number of choices of each list, and of each optional tensor
            name: argument.options
            for name, argument in description.arguments.items()
            if argument.options > 1 and not argument.is_scalar
        }

    @property
    def free(self) -> list[str]:
        """The dims whose sizes are not listed."""
        return [name for name, domain in self.domains.items() if not domain.listed]

    @property
    def growing(self) -> list[str]:
        """Those of them that are sizes of tensors, and no lengths of lists."""
        return [name for name in self.free if name not in self.lengths]

    @property
    def levels(self) -> list[FactorLevel]:
        return [(factor, level) for factor, levels in self.factors.items() for level in levels]

    def within(self, domains: Mapping[str, Domain], refused: Collection[FactorLevel]) -> "Space":
        """The same space with these domains, and without the `refused` levels."""
        space = copy.copy(self)
        space.domains = self.domains | dict(domains)
        space.classes = {name: space._size_classes(name) for name in space.domains}
        space.layouts = {
            name: tuple(each for each in layouts if (Factor("layout", name), each) not in refused) or layouts
            for name, layouts in self.layouts.items()
        }
        space.factors = {
            factor: tuple(level for level in levels if (factor, level) not in refused) or levels
            for factor, levels in space._factors().items()
        }
        return space

    def _size_classes(self, dim: str) -> dict[Level, Sequence[int]]:
        domain = self.domains[dim]
        if domain.listed:
            return {size: (size,) for size in domain.listed}
        classes: dict[Level, Sequence[int]] = {}
        for name in _LIST_CLASSES if dim in self.lengths else SIZE_CLASSES:
            sizes = SIZE_CLASSES[name]
            # In an op with many dims, a very long batch costs much and tells little.
            costly = name == "longest" and dim not in self.innermost and len(self.domains) > 3
            if (name in _EXTREME or costly) and not self.profile.extremes:
                continue
            if name == "empty":
                if domain.admits_empty:
                    classes[name] = sizes
                continue
            start = domain.rule.at_least - 1
            allowed = [domain.nearest(size if size > start else start + size) for size in sizes]
            if not set(allowed) <= {size for known in classes.values() for size in known}:
                classes[name] = tuple(dict.fromkeys(allowed))
        return classes

    def _factors(self) -> dict[Factor, tuple[Level, ...]]:
        description = self.description
        used = {pattern for patterns in self.patterns.values() for pattern in patterns}
        factors: dict[Factor, tuple[Level, ...]] = {
            VALUES: tuple(pattern for pattern in PATTERNS if pattern in used) or (NORMAL,),
            FOCUS: (ALL_TENSORS, *self._focus_levels()),
        }
        if description.leading is not None:
            factors[RANK] = tuple(range(len(description.leading))) or (1, 2, 0, 3)
        factors |= {Factor("dim", name): tuple(classes) for name, classes in self.classes.items()}
        for name, layouts in self.layouts.items():
            # Beside layouts that stride every dim, the few aligned cases that have this one are enough.
            pair_modules = [each for each in layouts if each != STRIDED or "stepped" not in layouts]
            factors[Factor("layout", name)] = tuple(pair_modules)
        factors |= {Factor("integers", name): patterns for name, patterns in self.integers.items()}
        for name, argument in description.arguments.items():
            if isinstance(argument.spec, Scalar):
                factors[Factor("option", name)] = ("low", "between", "high")
            elif argument.options > 1:
                factors[Factor("option", name)] = tuple(range(argument.options))
        return factors

    def _focus_levels(self) -> list[str]:
        """The tensors that can be given a value pattern on their own."""
        arguments = [name for name in self.patterns if name != UPSTREAM]
        return [name for name in self.patterns if name == UPSTREAM or len(arguments) > 1]

    def case(self, row: LevelRow, template: Case, turns: dict[tuple[Factor, Level], int]) -> Case:
        """The case for a row of levels. `turns` counts each size class's uses, so its sizes come in turn."""
        rng = random.Random(template.config)
        sizes, options = {}, {}
        for factor, level in row.items():
            if factor.kind == "dim":
                turn = turns[factor, level] = turns.get((factor, level), -1) + 1
                candidates = self.classes[factor.name][level]
                shift = 0 if level in EXCLUSIVE or turn == 0 else list(self.classes).index(factor.name)
                sizes[factor.name] = candidates[(turn + shift) % len(candidates)]
            elif factor.kind == "option":
                steps = {"low": 0, "between": rng.randrange(1, SCALAR_STEPS), "high": SCALAR_STEPS}
                options[factor.name] = steps[level] if isinstance(level, str) else level
        return self.assemble(
            template,
            sizes,
            int(row.get(RANK, 0)),
            {factor.name: str(level) for factor, level in row.items() if factor.kind == "layout"},
            self.values(str(row[VALUES]), str(row[FOCUS]))
            | {name: str(row[Factor("integers", name)]) for name in self.integers},
            options,
        )

    def assemble(
        self,
        template: Case,
        sizes: Mapping[str, int],
        rank: int,
        layouts: Mapping[str, str],
        values: Mapping[str, str],
        options: Mapping[str, int],
    ) -> Case:
        """The template with these fields. `rank` is a level of `RANK`, and the defaults are left out."""
        leading: tuple[int, ...] = ()
        sizes = {name: self._short(name, size) for name, size in sizes.items()}
        if self.description.leading:
            leading = self.description.leading[rank]
        elif LEADING in sizes and rank:
            leading = (*(2, 3)[: rank - 1], sizes[LEADING])
        return replace(
            template,
            sizes={name: size for name, size in sizes.items() if name != LEADING},
            leading=leading,
            layouts={name: layout for name, layout in layouts.items() if layout != CONTIGUOUS},
            values={name: pattern for name, pattern in values.items() if pattern != NORMAL},
            options={name: number for name, number in options.items() if number},
        )

    def _short(self, dim: str, size: int) -> int:
        """The size itself, unless it is that of a long list which the check does not ask for."""
        domain = self.domains[dim]
        if dim not in self.lengths or domain.listed or size <= domain.smallest + 2 * _SHORT_LIST:
            return size
        return domain.nearest(domain.smallest + size % _SHORT_LIST)

    def values(self, pattern: str, focus: str = ALL_TENSORS) -> dict[str, str]:
        """Each float tensor's pattern, when `pattern` goes to the `focus` or else to the arguments."""
        able = [name for name, patterns in self.patterns.items() if pattern in patterns]
        arguments = [name for name in able if name != UPSTREAM]
        chosen = [focus] if focus in able else arguments[: 1 if pattern in NON_FINITE else None] or able
        return {name: pattern if name in chosen else patterns[0] for name, patterns in self.patterns.items()}

    def plain(self, case: Case) -> Case:
        """The case with its sizes and options, and the plainest layouts and values that it may have."""
        return replace(
            Case(case.dtype, case.sizes, case.leading, options=case.options, config=case.config),
            layouts={name: each[0] for name, each in self.layouts.items() if each[0] != CONTIGUOUS},
            values={name: each[0] for name, each in self.allowed_values.items() if each[0] != NORMAL},
        )

    def changed(self, case: Case, factor: Factor, level: Level, focus: str = ALL_TENSORS) -> Case:
        """The case with one factor at another level. For a dim, `level` is a size."""
        if factor == VALUES:
            values = {**case.values, **self.values(str(level), focus)}
            return replace(case, values={name: each for name, each in values.items() if each != NORMAL})
        if factor.kind == "dim":
            return resized(case, factor.name, int(level))
        if factor.kind == "option":
            number = {"low": 0, "between": SCALAR_STEPS // 2, "high": SCALAR_STEPS}.get(str(level), level)
            return replace(case, options=_with_entry(case.options, factor.name, int(number), 0))
        if factor.kind == "layout":
            return replace(case, layouts=_with_entry(case.layouts, factor.name, str(level), CONTIGUOUS))
        return replace(case, values=_with_entry(case.values, factor.name, str(level), NORMAL))

    def choices(self, turn: int) -> dict[str, int]:
        """A choice for each listed option. Successive turns go through all of them."""
        return {name: turn % count for name, count in self.listed.items()}

    def reached(self, row: LevelRow, case: Case) -> LevelRow:
        """The levels of `row` that `case` still has, now that its sizes may have been cut."""
        reached = dict(row)
        for name, classes in self.classes.items():
            factor, size = Factor("dim", name), case.size(name)
            if name == LEADING and not case.leading:
                del reached[factor]
            elif size not in classes[row[factor]]:
                near = [level for level, sizes in classes.items() if min(sizes) <= size <= max(sizes)]
                ragged = [level for level in near if level != "round" or size % 16 == 0]
                reached.pop(factor)
                if ragged:
                    reached[factor] = ragged[0]
        return reached

    def admitted(self, case: Case, keep: Collection[str] = ()) -> Case:
        """The nearest case that meets the check's condition by a change of one dim, or else of two.

        Those in `keep` change last. If no such change will do, it is the case itself.
        """
        if meets_condition(self.description, case):
            return case
        dims = sorted((name for name in self.domains if name != LEADING), key=lambda name: name in keep)
        singles = (near for dim in dims for near in self._near(case, dim))
        pairs = itertools.combinations(dims, 2)
        doubles = (y for a, b in pairs for x in self._near(case, a) for y in self._near(x, b))
        candidates = itertools.islice(itertools.chain(singles, doubles), _MOST_NEIGHBOURS)
        return next((each for each in candidates if meets_condition(self.description, each)), case)

    def _near(self, case: Case, dim: str) -> Iterator[Case]:
        """The case with a dim at round sizes, and at those that relate to another's. The nearest is first."""
        size, domain, others = max(case.size(dim), 1), self.domains[dim], [n for n in case.all_sizes if n]
        wanted = {*domain.listed, size + 1, size - 1, size // 2, 2 * size}
        for other in (*others, *(2**power for power in range(9))):
            wanted |= {other, other - 1, other + 1, size // other * other, -(-size // other) * other}
            wanted |= {other // part for part in range(2, 9) if other % part == 0}
        sizes = {domain.nearest(each) for each in wanted} - {0, size}
        for each in sorted(sizes, key=lambda each: (max(each / size, size / each), each)):
            yield resized(case, dim, each)

    def smallest_in_class(self, case: Case) -> list[tuple[str, int]]:
        """Each dim that has a smaller size in its class, with the smallest. The largest gain comes first."""
        found = {}
        for name, classes in self.classes.items():
            size = case.size(name)
            least = min(next((sizes for sizes in classes.values() if size in sizes), [size]))
            if case.has_dim(name) and least < size:
                found[name] = least
        return sorted(found.items(), key=lambda item: item[1] / case.size(item[0]))

    def reduced(self, case: Case, keep: Collection[str] = ()) -> Case | None:
        """The case with one dim halved, or None if there is none to halve. Those in `keep` go last."""
        sizes = {name: case.size(name) for name in self.domains}
        movable = [
            name
            for name, domain in self.domains.items()
            if domain.halved(sizes[name]) < sizes[name]
            and not (name in keep and domain.listed)
            and name not in self.lengths
        ]
        spare = [name for name in movable if name not in keep]
        if above_two := [name for name in spare if sizes[name] > 2]:
            return self._halve(case, max(above_two, key=sizes.__getitem__))
        if LEADING in self.domains and len(case.leading) > 1:
            return replace(case, leading=case.leading[1:])
        if not movable:
            return None
        largest = max(movable, key=sizes.__getitem__)
        # A long dim is worth more than the second row of another, unless that row will not save it.
        return self._halve(case, spare[0] if spare and sizes[largest] <= 256 else largest)

    def _halve(self, case: Case, dim: str) -> Case:
        domain, size = self.domains[dim], case.size(dim)
        stays_round = size % 32 == 0 and size // 2 in domain
        return resized(case, dim, size // 2 if stays_round else domain.halved(size))


def resized(case: Case, dim: str, size: int) -> Case:
    if dim == LEADING:
        return replace(case, leading=(*case.leading[:-1], size))
    return replace(case, sizes={**case.sizes, dim: size})


def _with_entry(mapping: Mapping[str, T], name: str, value: T, plain: T) -> dict[str, T]:
    return {key: each for key, each in {**mapping, name: value}.items() if each != plain}
