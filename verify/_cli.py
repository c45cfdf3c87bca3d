"""The `kverify` command. Torch is imported only once a command needs it."""

import argparse
import os
import shutil
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from kverify._names import DEVICE_NAMES, PROFILE_NAMES
from kverify._run.options import choose_device, make_options, validate_report_folder
from kverify._run.project import default_targets
from kverify.errors import UsageError

_TARGET_HELP = "a file, a folder or a module; default: `targets` under [tool.kverify] in pyproject.toml"


def _workers(text: str) -> str:
    if text != "auto" and not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"give a number or 'auto', not {text!r}")
    return text


def _keywords(text: str) -> str:
    """Read here, since in a worker a wrong expression would end the session with a traceback."""
    from _pytest.mark.expression import Expression

    try:
        Expression.compile(text)
    except Exception as error:  # its class differs between versions of pytest
        raise argparse.ArgumentTypeError(
            f"cannot read {text!r}: {error}. Join parts of names with and, or and not."
        ) from None
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kverify",
        description="Check Triton kernels against PyTorch references in float64.",
        epilog="Exit status: 1 if a kernel failed; else 2 for wrong use, no checks, a partial run or a check "
        "without a verdict; else 0.",
    )
    parser.add_argument("--version", action="version", version=f"kverify {metadata.version('kverify')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run every check in the targets, and print the report")
    run.set_defaults(command=_run)
    run.add_argument("targets", nargs="*", metavar="TARGET", help=_TARGET_HELP)
    run.add_argument("--profile", choices=PROFILE_NAMES, default="default", help="how hard each sweep tries")
    run.add_argument(
        "--dtype", action="append", default=[], metavar="NAME", help="sweep only this dtype (repeatable)"
    )
    run.add_argument("--seed", type=int, metavar="N", help="make the run deterministic")
    run.add_argument(
        "-k", type=_keywords, metavar="EXPR", help="only the checks whose name and dtype match, as in pytest"
    )
    run.add_argument("-n", type=_workers, metavar="WORKERS", help="run in this many processes, or 'auto'")

    listing = commands.add_parser("list", help="name the checks in the targets")
    listing.set_defaults(command=_list)
    listing.add_argument("targets", nargs="*", metavar="TARGET", help=_TARGET_HELP)

    replay = commands.add_parser("replay", help="run one case again")
    replay.set_defaults(command=_replay)
    replay.add_argument("check", metavar="PATH::NAME", help="the check, as a failure prints it")
    replay.add_argument("case", metavar="CASE", help="the case, as a failure prints it")

    for command in (run, replay):
        command.add_argument(
            "--device", choices=DEVICE_NAMES, help="default: cuda where there is one, else cpu"
        )
        command.add_argument("--report", metavar="DIR", help="write report.json there")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    try:
        status = int(given.command(given))
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"kverify: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("kverify: interrupted", file=sys.stderr)
    except BrokenPipeError:  # as under `| head`. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:  # left to Python, the status would be 1, which says that a kernel failed
        traceback.print_exc()
        print("kverify: kverify itself failed, so there is no verdict. Please report it.", file=sys.stderr)
    return 2


def _style() -> dict[str, Any]:
    return {
        "width": shutil.get_terminal_size().columns,
        "colour": sys.stdout.isatty() and "NO_COLOR" not in os.environ,
    }


def _print(text: str) -> None:
    """A terminal that cannot show a user's characters must not cost the report."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _run(given: argparse.Namespace) -> int:
    targets = given.targets or default_targets()
    options = make_options(given.profile, tuple(given.dtype), given.device, given.seed)
    validate_report_folder(given.report)

    from kverify._report.report import exit_status
    from kverify._run.matrix import run_matrix
    from kverify._run.targets import find_checks

    choose_device(given.device)
    find_checks(targets)  # so that a wrong target is one clear error, and not one for each worker
    recorder = run_matrix(targets, options, given.k, given.n, given.report)
    if not recorder.results and not recorder.partial:
        raise UsageError("no check is left after -k and --dtype. `kverify list` names those there are.")
    _print("\n" + recorder.text(**_style()))
    return exit_status(recorder.results, recorder.partial)


def _list(given: argparse.Namespace) -> int:
    targets = given.targets or default_targets()

    from kverify._report.words import printable
    from kverify._run.targets import find_checks

    options, entries = make_options(), find_checks(targets)
    width = max(len(entry.name) for entry in entries)
    for entry in entries:
        if entry.is_check:
            _print(printable(f"{entry.name:<{width}}  {' '.join(entry.dtypes(options))}"))
    broken = [entry for entry in entries if entry.is_broken]
    for entry in broken:
        print(printable(entry.run(entry.dtypes(options)[0], options).message), file=sys.stderr)
    return 2 if broken else 0


def _replay(given: argparse.Namespace) -> int:
    from kverify._dtypes import dtype_name
    from kverify._report.report import Report, exit_status
    from kverify._report.terminal import render_text
    from kverify._run.targets import find_check
    from kverify._sweep.case import decode

    case = decode(given.case)
    validate_report_folder(given.report)
    options = make_options(device=given.device, seed=0)
    results = [find_check(given.check).run(dtype_name(case.dtype), options, case=case)]
    if given.report:
        Report(results).write(given.report)
    _print(render_text(results, **_style()))
    return exit_status(results)
