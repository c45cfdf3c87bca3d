"""Shared fixtures: a user's project in a temporary folder, ways to run kverify, and devices."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import kverify as kv
from kverify._cli.main import main
from kverify._engine import prepared_case
from kverify._engine.rounds import Round
from kverify._engine.runner import Runner

# Plain torch functions stand in for kernels, since they cost a fraction of Triton's.
PRELUDE = """\
import torch
import kverify as kv

def double(x):
    return 2 * x

def triple(x):
    return 3 * x

def checked(kernel, **settings):
    cheap = dict(dtypes=[torch.float32], grad=False, dims={"D": [1, 2, 3, 64]})
    return dict(kernel=kernel, reference=double, args={"x": "D"}, **cheap | settings)

"""


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


class Project:
    def __init__(self, path):
        self.path = path
        self.environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}

    def write(self, name, text, prelude=PRELUDE):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(prelude * name.endswith(".py") + textwrap.dedent(text))
        return file

    def start(self, module, *arguments, **options):
        """`python -m module` in a process of its own."""
        return subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=self.path,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def spawn(self, module, *arguments):
        with self.start(module, *arguments) as process:
            out, err = process.communicate()
        return Outcome(process.returncode, out, err)

    def report(self, folder="report"):
        return json.loads((self.path / folder / "report.json").read_text())

    def checks(self, folder="report"):
        """By their short names, for a run in one dtype."""
        return {check["name"].partition("::")[2]: check for check in self.report(folder)["checks"]}

    def statuses(self, folder="report"):
        return {name: check["status"] for name, check in self.checks(folder).items()}


class LocalProject(Project):
    """Also runs commands in this process, which has already paid for importing torch."""

    def __init__(self, path, capsys):
        super().__init__(path)
        self._capsys = capsys

    def kverify(self, *arguments):
        return self._captured(lambda: main(arguments))

    def run(self, *arguments):
        return self.kverify("run", "-n0", "--profile=quick", *arguments)

    def pytest(self, *arguments):
        fixed = ["-pno:cacheprovider", "-pno:faulthandler", "--capture=sys", "--kverify-profile=quick"]
        return self._captured(lambda: pytest.main([*fixed, *arguments]))

    def forget_modules(self):
        for name, module in list(sys.modules.items()):
            namespace = getattr(module, "__dict__", {})
            if name.startswith("_kverify_target") or str(namespace.get("__file__")).startswith(
                str(self.path)
            ):
                del sys.modules[name]

    def _captured(self, command):
        self._capsys.readouterr()
        try:
            status = command()
        except SystemExit as ended:
            status = ended.code
        self.forget_modules()
        return Outcome(status, *self._capsys.readouterr())


@pytest.fixture(autouse=True)
def first_round_only(monkeypatch):
    """Later rounds change no verdict, and would double the time. The tests about them override this."""
    monkeypatch.setattr(Runner, "first_round", lambda runner: Round(runner.run()))


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a file may change twice within a second
    made = LocalProject(Path.cwd(), capsys)
    yield made
    made.forget_modules()


@pytest.fixture
def cli(capsys):
    def cli(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return cli


@pytest.fixture(scope="session")
def swept():
    """Sweeps a kernel against doubling, or another reference, and returns its entry in report.json."""

    def swept(kernel, reference=lambda x: 2 * x, shape="M N", dtype="bf16", profile="quick", **settings):
        check = kv.check(kernel, reference, {"x": shape}, **{"grad": False} | settings)
        report = check.run(profile=profile, dtype=dtype, device="cpu", seed=0)
        return report.to_dict()["checks"][0] | {"text": str(report)}

    return swept


@pytest.fixture
def randn():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, generator=generator).to(dtype)


NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


@pytest.fixture
def opaque(monkeypatch):
    """No kernel gets an unrounded run, as a CUDA extension does not. The reference's noise judges alone."""
    monkeypatch.setattr(prepared_case, "_UNROUNDED", -1)
