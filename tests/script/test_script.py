"""`kverify replay --script`: the script fails as the case does, and passes once the kernel is fixed."""

import itertools
import runpy
import subprocess
import sys
import textwrap

import pytest

from kverify._script.command import write_script
from kverify.errors import UsageError

HEAD = "import functools\nimport torch\nimport kverify as kv\n"
_numbers = itertools.count()


@pytest.fixture
def script_of(tmp_path, monkeypatch):
    """Each project has modules of new names, since this process keeps those that it has imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def script_of(source, case="v1,bfloat16,dim.N=5", name="check", path="repro.py", **others):
        number = next(_numbers)
        files = {f"{key}{number}.py": text for key, text in (others | {"project": source}).items()}
        for file, text in files.items():
            (tmp_path / file).write_text(HEAD + textwrap.dedent(text).replace("$", str(number)))
        write_script(path, f"project{number}.py::{name}", case, "a\nb\rc")
        for file in files:
            (tmp_path / file).unlink()
        return tmp_path / path

    return script_of


def faults(script):
    return list(runpy.run_path(str(script))["reproduce"]("cpu"))


def fixed(script):
    text = script.read_text()
    assert text.count("FAULT = 1") == 1
    script.write_text(text.replace("FAULT = 1", "FAULT = 0"))
    return script


DOUBLE = """
    FAULT = 1

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor=2):
            out = factor * x
            {forward}
            return out

        @staticmethod
        def backward(ctx, grad):
            dx = 2 * grad
            {backward}
            return dx, None

    check = kv.check(Double.apply, lambda x, factor=2: factor * x, {{"x": "N"}}{settings})
"""


@pytest.mark.parametrize(
    ("parts", "case", "said"),
    [
        ({"forward": "out[-1] += FAULT"}, "dim.N=5", "out is wrong in 1 of 5 elements, first at (4,)"),
        ({"forward": "out[-1] += FAULT"}, "dim.N=3000", "out is wrong in 1 of 3000 elements"),
        ({"forward": "x.data += FAULT"}, "dim.N=5", "x, or the memory around it, is overwritten"),
        ({"backward": "dx = None if FAULT else dx"}, "dim.N=5", "grad.x is missing"),
        (
            {"backward": "dx += FAULT * (grad.stride(0) - 1)"},
            "dim.N=5,layout.grad.out=stepped",
            "grad.x is wrong",
        ),
        (
            {"forward": "out += FAULT * (x.stride(0) - 1); x.data.zero_()", "settings": ", inplace='x'"},
            "dim.N=5,layout.x=stepped",
            "out is wrong",
        ),
    ],
)
def test_it_shows_the_fault_until_that_is_fixed(script_of, parts, case, said):
    source = DOUBLE.format(**{"forward": "", "backward": "", "settings": ""} | parts)
    script = script_of(source, f"v1,bfloat16,{case}")

    (fault,) = faults(script)
    assert said in fault
    assert faults(fixed(script)) == []


def test_a_bias_below_one_ulp_shows(script_of):
    source = """
        FAULT = 1

        def kernel(x):
            return ((x.float() * 1.1).view(torch.int32) & -(65536**FAULT)).view(torch.float32).to(x.dtype)

        check = kv.check(kernel, lambda x: x * 1.1, {"x": "N"}, grad=False, precision="fused")
    """
    script = script_of(source, "v1,bfloat16,dim.N=4000")

    assert "where rounding explains" in faults(script)[0]
    assert faults(fixed(script)) == []


def test_it_takes_what_the_kernel_needs_from_the_project_and_no_more(script_of):
    helpers = """
        FAULT = 1
        UNUSED = 3

        def shifted(x, by):
            return x + by * FAULT
    """
    source = """
        from helpers$ import shifted as moved

        @kv.op({"x": "N"})
        def reference(x):
            return x.clone()

        @kv.implements(reference)
        def kernel(x):
            return functools.partial(moved, by=2)(x)

        if __name__ == "__main__":
            kernel = None
    """
    script = script_of(source, name="kernel", helpers=helpers)

    assert not any(word in script.read_text() for word in ("UNUSED", "kv.", "helpers", "def reference"))
    assert "out is wrong" in faults(script)[0]
    assert faults(fixed(script)) == []


@pytest.mark.parametrize("kernel", ["lambda x: x.sin()", "functools.partial(torch.mul, other=3)", "sin"])
def test_a_kernel_need_not_be_a_function_of_the_project(script_of, kernel):
    script = script_of(f"from torch import sin\ncheck = kv.check({kernel}, lambda x: x.cos(), {{'x': 'N'}})")

    assert "out is wrong" in faults(script)[0]


SCALE = """
    FAULT = 1

    class Plain(torch.nn.Module):
        def __init__(self, N, shift=0.0):
            super().__init__()
            self.weight, self.shift = torch.nn.Parameter(torch.ones(N)), shift
            self.register_buffer("total", torch.zeros(N))

        def forward(self, x):
            self.total += x.detach()
            return x * self.weight + self.shift

    class Fused(torch.nn.Module):
        def __init__(self, N, shift=0.0):
            super().__init__()
            self.w = w = torch.nn.Parameter(torch.ones(N))
            self.apply_w = lambda x: x * {weight} + shift
            self.register_buffer("total", torch.zeros(N))

        def forward(self, x):
            self.total = self.total + {added} * x.detach()
            return self.apply_w(x)

    check = kv.check({pair}, {{"x": "N"{more}}})
"""


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"weight": "(w + FAULT * (w - w.detach()))", "more": ", 'shift': [2.0]"}, "grad.weight is wrong"),
        ({"added": "(1 + FAULT)", "pair": "Fused(5), Plain(5)"}, "total is wrong"),
    ],
)
def test_a_script_holds_a_pair_of_modules(script_of, parts, said):
    script = script_of(
        SCALE.format(**{"weight": "w", "added": 1, "pair": "Fused, Plain", "more": ""} | parts)
    )

    assert [fault[: len(said)] for fault in faults(script)] == [said]
    assert faults(fixed(script)) == []


def test_a_script_holds_modules_that_are_arguments(script_of):
    source = """
        FAULT = 1

        class Twice(torch.nn.Linear):
            def forward(self, x):
                return 2 * super().forward(x)

        args = {"x": "N", "layers": lambda N: [Twice(N, N), torch.nn.Tanh()]}
        check = kv.check(
            lambda x, layers: layers[1](layers[0](x + FAULT)), lambda x, layers: layers[1](layers[0](x)), args
        )
    """
    script = script_of(source)

    assert "out is wrong" in faults(script)[0]
    assert faults(fixed(script)) == []


def test_a_script_holds_a_buffer(script_of):
    source = """
        FAULT = 1

        def double_into(x, out):
            out[FAULT:] = 2 * x[FAULT:]

        check = kv.check(double_into, lambda x: 2 * x, {"x": "N", "out": kv.Buffer("N")}, grad=False)
    """
    script = script_of(source, "v1,bfloat16,dim.N=5,layout.out=stepped")

    assert "out is wrong in 1 of 5" in faults(script)[0]
    assert faults(fixed(script)) == []


def test_modules_whose_names_clash_stay_imports(script_of):
    other = "K = 1\ndef add(x):\n    return x + K"
    source = "from other$ import add\nK = 2\ncheck = kv.check(lambda x: add(x) * K, torch.clone, {'x': 'N'})"

    text = script_of(source, other=other).read_text()

    assert "from the project: send that along" in text
    assert "K = 1" not in text


@pytest.mark.parametrize(
    ("source", "case", "cause"),
    [
        ("check = [kv.check(lambda x: x * k, torch.clone, {'x': 'N'}) for k in (1, 2)][0]", 5, "in a loop"),
        (
            "check = kv.check(torch.sin, torch.sin, {'x': 'N'}, kernel_backward=lambda x: x)",
            5,
            "kernel_backward",
        ),
        ("check = kv.check(torch.clone, torch.clone, {'x': 'N'})", 2**21, "more than 2\\^20 elements"),
        ("check = kv.check(torch.clone, lambda x: x / 0 * 0, {'x': 'N'})", 5, "no finite float64 result"),
        ("check = kv.check(torch.clone, torch.clone, {'x': 'N', 'y': '?'})", 5, "the check is broken"),
        ("check = kv.check(torch.clone, lambda x: x * torch.rand_like(x), {'x': 'N'})", 5, "is random"),
    ],
)
def test_what_no_script_can_hold_is_refused(script_of, tmp_path, source, case, cause):
    with pytest.raises(UsageError, match=cause):
        script_of(source, f"v1,bfloat16,dim.N={case}")
    assert not (tmp_path / "repro.py").exists()


def test_it_replaces_an_earlier_script_but_no_other_file(script_of, tmp_path):
    source = "check = kv.check(torch.clone, torch.clone, {'x': 'N'})"
    (tmp_path / "mine.py").write_text("a day's work")

    assert script_of(source) == script_of(source)
    with pytest.raises(UsageError, match="exists and is no such script"):
        script_of(source, path="mine.py")
    assert (tmp_path / "mine.py").read_text() == "a day's work"


@pytest.mark.slow
def test_a_triton_kernel_through_the_command(cli, tmp_path, monkeypatch):
    source = """
        import triton
        import triton.language as tl

        @triton.jit
        def _copy(x, out, n):
            at = tl.arange(0, 8)
            tl.store(out + at, tl.load(x + at, at < n - 1, other=0), at < n)

        def copy(x):
            out = torch.empty_like(x)
            _copy[(1,)](x, out, len(x))
            return out

        check = kv.check(copy, torch.clone, {"x": "N"}, grad=False)
    """
    (project := tmp_path / "in_triton.py").write_text(HEAD + textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    status, _, _ = cli("replay", "in_triton.py::check", "v1,float16,dim.N=5", "--script", "bug/repro.py")
    project.unlink()
    done = subprocess.run([sys.executable, "repro.py"], cwd="bug", capture_output=True, text=True)

    assert status == done.returncode == 1
    assert "out is wrong in 1 of 5 elements, first at (4,): 0, expected" in done.stdout


def test_a_case_with_nan_padding_gets_no_script(script_of):
    source = """
        padded = kv.Tensor("N", where=lambda N: torch.arange(N) < 3)
        check = kv.check(torch.clone, torch.clone, {"x": padded})
    """
    with pytest.raises(UsageError, match="the NaN in this case's padding"):
        script_of(source)
