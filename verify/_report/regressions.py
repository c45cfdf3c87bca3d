"""What got worse between two reports."""

from collections.abc import Callable, Iterator, Sequence

from kverify._report.growth import growth
from kverify._report.merging import by_check, recorded
from kverify._report.report import Report
from kverify._report.results import CheckResult
from kverify._report.words import needs_attention, one_line, plural, some

_JUDGED = ("passed", "xfailed")


def regressions(old: Report, new: Report, *, selected: Callable[[str, str], bool] | None = None) -> list[str]:
    """`selected(name, dtype)` says which of the old checks the new run was meant to include."""
    before, after = recorded(old), recorded(new)
    found = []
    for key in before | after:
        if now := after.get(key):
            was = before.get(key)
            same_cases = was is not None and (was.seed, was.profile) == (now.seed, now.profile)
            changes = list(_changes(was.result if was else None, now.result, same_cases))
        else:
            was_owed = not (new._partial or new._shard) and (selected is None or selected(*key))
            changes = ["the check is gone"] * was_owed
        found += [one_line(f"{_label(key)}: {change}") for change in changes]
    return found


def _label(key: tuple[str, str]) -> str:
    return "{} [{}]".format(*key)


def _changes(old: CheckResult | None, new: CheckResult, same_cases: bool) -> Iterator[str]:
    if old is None:
        yield from [f"a new check, whose status is {new.status}"] * needs_attention(new.status)
    elif old.status not in _JUDGED:
        is_worse = needs_attention(new.status) and old.status not in (new.status, "failed")
        yield from [f"its status went from {old.status} to {new.status}"] * is_worse
    elif new.status not in (old.status, "passed"):
        yield f"its status went from {old.status} to {new.status}"
    else:
        tensors = {tensor.name: tensor for tensor in new.tensors}
        if gone := [tensor.name for tensor in old.tensors if tensor.name not in tensors]:
            yield f"no longer compared: {some(gone)}"
        for before in old.tensors:
            # The size of a known fault is noise.
            if (after := tensors.get(before.name)) is None or before.tolerance_used > 1:
                continue
            if grown := growth(before, after, same_cases and old.device == new.device):
                levels = before.precision, after.precision
                met = "; it met {}, and now {}".format(*levels) * (all(levels) and len(set(levels)) > 1)
                yield f"the error of {before.name} has grown: {grown}{met}"


def in_common(old: Report, new: Report) -> int:
    return len(recorded(old).keys() & by_check(new._results).keys())


def remarks(old: Report, new: Report) -> list[str]:
    """What differs and is no regression, or might explain one."""
    before, after = {key: each.result for key, each in recorded(old).items()}, by_check(new._results)
    said = [f"{plural(in_common(old, new), 'check')} in both reports"]
    devices = [some(sorted({r.gpu or r.device for r in each._results} - {""})) for each in (old, new)]
    settings = [("profile", old._profile, new._profile), ("device", *devices)]
    settings += [(name, version, new._versions.get(name)) for name, version in old._versions.items()]
    said += [f"{name}: {was} before, {now} now" for name, was, now in settings if was and now and was != now]
    if old._partial or old._shard:
        said.append("the old report holds only a part of its run")
    if new._kept:
        said.append(f"the new report keeps {plural(len(new._kept), 'check')} from an earlier run")
    if (new._partial or new._shard) and (absent := before.keys() - recorded(new).keys()):
        kind = "partial" if new._partial else "one shard"
        said.append(
            f"the new report is {kind}, so the {plural(len(absent), 'check')} that it lacks may be fine"
        )
    for key, result in after.items():
        if (earlier := before.get(key)) is None:
            said += [f"{_label(key)}: new"] * (not needs_attention(result.status))
            continue
        if needs_attention(earlier.status):
            said.append(f"{_label(key)}: {earlier.status} before, {result.status} now")
        added = [line for line in result.declared if line not in earlier.declared]
        said += [f"{_label(key)}: newly declared: {line}" for line in added]
    return [one_line(line) for line in said]


def regressions_text(found: Sequence[str], baseline: object) -> str:
    against = f"against {one_line(str(baseline))}"
    if not found:
        return f"kverify: no regression {against}"
    return "\n".join([f"kverify: {plural(len(found), 'regression')} {against}", *(f"  {x}" for x in found)])
