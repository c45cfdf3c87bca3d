"""What a soak has seen, and how it is printed."""

import bisect
from collections import Counter
from dataclasses import dataclass, field

SHARES = (0.25, 0.5, 0.7, 0.85, 1.0)  # of the tolerance
NEAREST = 10


@dataclass(frozen=True)
class Turn:
    name: str
    dtype: str
    seeds: range


@dataclass(frozen=True)
class Seen:
    """One case."""

    seed: int
    case: str
    used: float
    tensor: str  # the one that used most
    alarm: str | None
    launched: bool  # Triton code


@dataclass(frozen=True)
class Mishap:
    """A sweep that was too weak, or could not be carried out."""

    message: str


@dataclass
class Record:
    cases: dict[Turn, list[Seen]] = field(default_factory=dict)
    mishaps: list[str] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(map(len, self.cases.values()))

    def add(self, turn: Turn, event: Seen | Mishap) -> None:
        if isinstance(event, Mishap):
            self.mishaps.append(f"MISHAP {turn.name} [{turn.dtype}] {event.message}")
            print(self.mishaps[-1], flush=True)
            return
        self.cases.setdefault(turn, []).append(event)
        if event.alarm:
            print(f"ALARM {line(turn, event)}\n    {event.alarm}", flush=True)

    def progress(self, turn: Turn, seconds: float) -> str:
        seen = self.cases.get(turn, [])
        worst = max((each.used for each in seen), default=0)
        figures = f"{len(seen)} cases, {seconds:.0f} s, up to {worst:.0%}"
        return f"{self.count:>7} {turn.name} [{turn.dtype}]: {figures}"

    def summary(self) -> tuple[list[str], int]:
        """Its lines, and the number of alarms."""
        rows = [(turn, each) for turn, seen in self.cases.items() for each in seen]
        alarms = [row for row in rows if row[1].alarm]
        passed = sorted((row for row in rows if not row[1].alarm), key=lambda row: -row[1].used)
        counts = Counter((turn.name.partition("::")[0], turn.dtype) for turn, _ in rows)
        dtypes = sorted({dtype for _, dtype in counts})
        lines = [f"{'cases':<50}" + "".join(f"{dtype:>10}" for dtype in dtypes)]
        for source in sorted({source for source, _ in counts}):
            lines.append(f"{source:<50}" + "".join(f"{counts[source, dtype]:>10}" for dtype in dtypes))
        launched = sum(each.launched for _, each in rows)
        lines.append(f"{launched} of them launched Triton code")
        bins = Counter(bisect.bisect_left(SHARES, each.used) for _, each in passed)
        lines += ["tolerance used"] + [f"  up to {top:>4.0%}{bins[i]:>8}" for i, top in enumerate(SHARES)]
        lines += ["nearest to an alarm", *(f"  {line(*row)}" for row in passed[:NEAREST])]
        lines += [f"ALARM {line(*row)}" for row in alarms] + self.mishaps
        seeds = {each.seed for _, each in rows}
        lines.append(
            f"{len(alarms)} alarms and {len(self.mishaps)} mishaps in {len(rows)} cases of "
            f"{len({turn.name for turn in self.cases})} checks, with {len(seeds)} seeds "
            f"from {min(seeds, default=None)} to {max(seeds, default=None)}"
        )
        return lines, len(alarms)


def line(turn: Turn, seen: Seen) -> str:
    return f"{seen.used:.0%} in {seen.tensor}: kverify replay {turn.name} {seen.case}"
