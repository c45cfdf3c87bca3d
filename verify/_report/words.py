"""What the report and the progress lines have in common."""

from kverify._report.results import CheckResult

STYLES = {
    "passed": "green",
    "failed": "bold red",
    "error": "bold yellow",
    "xfailed": "yellow",
    "skipped": "dim",
}
_SHORT = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def short_dtype(dtype: str) -> str:
    return _SHORT.get(dtype, dtype)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def counts(result: CheckResult) -> str:
    parts = [plural(result.cases, "case")]
    parts += [f"{count} {reason}" for reason, count in result.not_compared.items()]
    if result.remembered:
        parts.append(f"{result.remembered} remembered")
    return ", ".join(parts)


def printable(text: str) -> str:
    """Control characters in a user's text must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
