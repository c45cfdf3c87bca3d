"""The `kverify` command. Torch is imported only once a command needs it."""

import argparse
import os
import shutil
import sys
import tomllib
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

from kverify._names import DEVICE_NAMES, PROFILE_NAMES
from kverify._run.options import choose_device, make_options
from kverify.errors import UsageError

_TARGET_HELP = "a file, a folder or a module; default: `targets` under [tool.kverify] in pyproject.toml"


def _workers(text: str) -> str:
    if text != "auto" and not text.isdigit():
        raise argparse.ArgumentTypeError(f"give a number or 'auto', not {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kverify",
        description="Check Triton kernels against PyTorch references in float64.",
        epilog="Exit status: 1 if a kernel failed; else 2 for wrong use or a check without a verdict; else 0.",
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
    run.add_argument("-k", metavar="EXPR", help="only the checks whose name and dtype match, as in pytest")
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
        return int(given.command(given))
    except UsageError as error:
        print(f"kverify: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("kverify: interrupted", file=sys.stderr)
    return 2


def _targets(given: argparse.Namespace) -> list[str]:
    if given.targets:
        return list(given.targets)
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (file := folder / "pyproject.toml").is_file():
            try:
                table = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("kverify", {})
            except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
                raise UsageError(f"cannot read {file}: {error}") from None
            targets = table.get("targets", [])
            if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
                raise UsageError(f"in {file}, [tool.kverify] targets must be a list of strings.")
            if targets:
                return [os.path.relpath(folder / t) if (folder / t).exists() else t for t in targets]
            break
    raise UsageError(
        "name a file, a folder or a module to check, or list them as `targets` under [tool.kverify] in "
        "pyproject.toml. `kverify run kverify.kernels` checks the kernels that ship with kverify."
    )


def _style() -> dict[str, Any]:
    return {
        "width": shutil.get_terminal_size().columns,
        "colour": sys.stdout.isatty() and "NO_COLOR" not in os.environ,
    }


def _run(given: argparse.Namespace) -> int:
    from kverify._plugin import validate_report_folder

    targets = _targets(given)
    make_options(given.profile, tuple(given.dtype), given.device, given.seed)
    validate_report_folder(given.report)

    import pytest

    from kverify._report.report import exit_status
    from kverify._run.matrix import Front
    from kverify._run.targets import find_checks

    choose_device(given.device)
    find_checks(targets)  # so that a wrong target is one clear error, and not one for each worker
    with ExitStack() as stack:
        front = Front(stack)
        code = pytest.main(_pytest_arguments(given, targets), plugins=[front])
    if front.errors or front.recorder is None or code == pytest.ExitCode.USAGE_ERROR:
        raise UsageError("\n".join(["the run could not be carried out.", *front.errors]))
    if not front.recorder.results and not front.recorder.partial:
        raise UsageError("no check is left after -k and --dtype. `kverify list` names those there are.")
    print("\n" + front.recorder.text(**_style()))
    return exit_status(front.recorder.results, front.recorder.partial)


def _pytest_arguments(given: argparse.Namespace, targets: list[str]) -> list[str]:
    """A session that the user's own pytest settings and plugins have no part in."""
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = ["-c", os.devnull, "--rootdir", ".", "--noconftest", "--capture=no", "--assert=plain"]
    for plugin in (
        "no:cacheprovider",
        "no:faulthandler",
        "xdist.plugin",
        "kverify._plugin",
        "kverify._run.matrix",
    ):
        arguments += ["-p", plugin]
    values = {"profile": [given.profile], "dtype": given.dtype, "target": targets}
    values |= {
        name: [value] for name in ("device", "seed", "report") if (value := getattr(given, name)) is not None
    }
    arguments += [f"--kverify-{name}={value}" for name, each in values.items() for value in each]
    arguments += ["-k", given.k] if given.k else []
    return arguments + (["-n", given.n, "--dist=worksteal"] if given.n else [])


def _list(given: argparse.Namespace) -> int:
    targets = _targets(given)

    from kverify._run.targets import find_checks

    options, status = make_options(), 0
    entries = find_checks(targets)
    for entry in entries:
        print(f"{entry.name:<{max(len(e.name) for e in entries)}}  {' '.join(entry.dtypes(options))}")
        if entry.is_broken:
            print(entry.run(entry.dtypes(options)[0], options).message, file=sys.stderr)
            status = 2
    return status


def _replay(given: argparse.Namespace) -> int:
    from kverify._dtypes import dtype_name
    from kverify._plugin import validate_report_folder
    from kverify._report.report import Report, exit_status
    from kverify._report.terminal import render_text
    from kverify._run.targets import find_check
    from kverify._sweep.case import decode

    case = decode(given.case)
    validate_report_folder(given.report)
    results = [
        find_check(given.check).run(
            dtype_name(case.dtype), make_options(device=given.device, seed=0), case=case
        )
    ]
    if given.report:
        Report(results).write(given.report)
    print(render_text(results, **_style()))
    return exit_status(results)
