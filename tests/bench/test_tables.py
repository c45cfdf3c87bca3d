"""What is timed, in which case, and what the table then holds."""

import pytest
import torch

from kverify._bench import tasks
from kverify._cli.main import main
from kverify.errors import UsageError

pytestmark = pytest.mark.usefixtures("inline")

ONE = "fine = kv.check(lambda x, w: x * w, scale)"


def test_the_implementations_of_an_op_share_a_table(bench):
    benched = bench("""
        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                spend(3 if any(ctx.needs_input_grad) else 2)
                ctx.save_for_backward(x, w)
                return x * w

            @staticmethod
            def backward(ctx, up):
                spend(5)
                x, w = ctx.saved_tensors
                return up * w, (up.float() * x.float()).sum(0).to(w.dtype)

        work = kv.Work(flops=lambda B, D: 1e7 * B * D, bytes=lambda x: 1000 * x.nbytes)
        fused = kv.check(Fused.apply, scale, work=work)
        forward_only = kv.check(lambda x, w: (spend(8), x * w)[1], scale, grad=False)
    """)
    rows, (table,) = benched.rows(), benched.report["speeds"]

    assert benched.status == 0
    assert list(rows) == ["fused", "forward_only", "eager PyTorch", "plain copy"]
    assert (table["op"], table["dims"], table["gpu"]) == ("scale", {"B": 8, "D": 64}, "Pretend GPU")
    kinds = ("forward", "forward_with_autograd", "backward", "total")
    assert [rows["fused"][kind]["median"] for kind in kinds] == [2, 3, 5, 8]
    assert (rows["fused"]["allocated"], rows["fused"]["reserved"]) == (2**21, 2**25)
    assert (rows["forward_only"]["forward"]["median"], rows["forward_only"]["total"]) == (8, None)
    assert rows["eager PyTorch"]["errors"]["out"] == pytest.approx(rows["fused"]["errors"]["out"])
    assert 2**-10 < rows["fused"]["errors"]["out"] < 2**-8
    assert list(rows["eager PyTorch"]["errors"]) == ["out", "grad.x", "grad.w"]
    assert (table["flops"], table["bytes"]) == (512e7, 1_024_000)
    assert "scale [bf16] model: B 8, D 64" in benched.out


def test_a_module_is_timed_with_its_weights(bench):
    benched = bench("""
        class Plain(torch.nn.Module):
            def __init__(self, D):
                super().__init__()
                self.w = torch.nn.Parameter(torch.randn(D))

            def forward(self, x):
                return x * self.w

        class Fast(Plain):
            def forward(self, x):
                spend(7)
                return x * self.w

        fast = kv.check(Fast, Plain, {"x": "B D"}, dims={"B": [1, 8], "D": [3, 64]}, examples=MODEL, **CHEAP)
    """)

    assert [row["forward"]["median"] for row in benched.rows().values()] == [7, 100]
    assert [list(row["errors"]) for row in benched.rows().values()] == [["out", "grad.x", "grad.w"]] * 2


def test_each_call_of_a_kernel_that_works_in_place_gets_the_same_values(bench):
    benched = bench("""
        class InPlace(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                spend(float(x.abs().sum()))
                ctx.mark_dirty(x)
                return x.mul_(2)

            @staticmethod
            def backward(ctx, up):
                spend(float(up.abs().sum()))
                return up.mul_(2)

        in_place = kv.check(
            InPlace.apply, lambda x: 2 * x, {"x": "B D"}, inplace=["x", "grad.out"], examples=MODEL, **CHEAP
        )
    """)
    row = benched.rows()["in_place"]

    for time in (row["forward"], row["forward_with_autograd"], row["backward"]):
        assert 350 < time["p20"] == time["p80"] < 470  # 512 normal values, of mean size 0.8


def test_a_buffer_and_a_manual_backward(bench):
    benched = bench("""
        def into(x, w, out):
            return torch.mul(x, w, out=out)

        def backward(x, w, grad_out):
            spend(4)
            return grad_out * w, (grad_out.float() * x.float()).sum(0).to(w.dtype)

        manual = kv.check(into, scale, {"out": kv.Buffer("B D")}, kernel_backward=backward)
    """)

    assert benched.rows()["manual"]["backward"]["median"] == 4
    assert benched.statuses() == {"manual": "timed", "eager PyTorch": "timed"}


def test_results_in_fp8_and_fp4_are_timed(bench):
    source = """
        def quantised(x, packed):
            return x.float().to(torch.float8_e4m3fn), packed.clone()

        def described(x):
            args = {"x": x, "packed": kv.Tensor("B D", dtype=torch.float4_e2m1fn_x2)}
            return kv.check(quantised, quantised, args, grad=False, examples=MODEL, **CHEAP)

        first, second = described("B D"), described(kv.Tensor("B D", scale=1.0, dense="D"))
    """
    assert set(bench(source).statuses().values()) == {"timed"}


def test_a_swept_dim_drops_the_lengths_that_were_written_for_another_size(bench):
    source = """
        def head(x, count):
            spend(float(count.sum()))
            return x * 2

        size = kv.Example({"B": 2, "N": 900}, options={"count": torch.tensor([700, 900], dtype=torch.int32)})
        args = {"x": "B N", "count": kv.Lengths("B", at_most="N", at_least=1)}
        check = kv.check(head, lambda x, count: x * 2, args, examples={"model": size}, grad=False, **CHEAP)
    """
    benched = bench(source, "N=900,10")

    assert [(t["dims"], t["swept"]) for t in benched.report["speeds"]] == [
        ({"B": 2, "N": 10}, ["N"]),
        ({"B": 2, "N": 900}, ["N"]),
    ]
    assert benched.rows(0)["check"]["forward"]["median"] <= 20
    assert benched.rows(1)["check"]["forward"]["median"] == 1600


def test_all_rows_get_the_same_options_and_any_checks_size(bench):
    source = """
        @kv.op(args={"x": "D", "k": [2, 4, 8]}, grad=False, **CHEAP)
        def times(x, k=2):
            return k * x

        def kernel(x, k=2):
            spend(k)
            return k * x

        sizes = {"any": kv.Example({"D": 5}), "eight": kv.Example({"D": 5}, options={"k": 8})}
        general = kv.check(kernel, times)
        narrow = kv.check(kernel, times, {"k": [4]})
        sized = kv.check(kernel, times, {"k": [8, 4]}, examples=sizes)
        wide = kv.check(kernel, times, dims={"D": [64]})
        unchosen = kv.check(kernel, times, dtypes="fp16")
    """
    benched = bench(source, keywords="times and not unchosen", without=["eager", "compile"])

    def told(table):
        return {name: row["note"] or row["forward"]["median"] for name, row in benched.rows(table).items()}

    assert told(0) == {"general": 4, "narrow": 4, "sized": 4, "wide": "its D is 64"}
    assert told(1) == {"general": 8, "narrow": "it does not take k=8", "sized": 8, "wide": "its D is 64"}


def test_rows_that_get_different_values_are_named(bench):
    benched = bench(f"""
        {ONE}
        same = kv.check(torch.mul, scale, {{"w": kv.Tensor("D", where=lambda D: torch.ones(D))}})
        positive = kv.check(torch.mul, scale, {{"w": kv.Tensor("D", sign=1)}})
    """)

    assert benched.report["speeds"][0]["notes"] == ["positive and fine get different values for w"]


def test_a_baseline_that_fails_is_a_row_that_says_so(bench, monkeypatch):
    def uncompilable(function):
        def call(*arguments):
            raise RuntimeError("no C compiler\nand much more")

        return call

    monkeypatch.setitem(tasks._WRAPS, "torch.compile", uncompilable)
    source = """
        def greedy(x):
            if is_timed(x) and x.dtype == torch.bfloat16 and x.requires_grad:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 64 GiB")
            return 2 * x

        lean = kv.check(lambda x: 2 * x, greedy, {"x": "B D"}, examples=MODEL, **CHEAP)
    """
    benched = bench(source, without=())

    assert benched.status == 0
    assert "eager PyTorch: error, so no speed: out of memory" in benched.out
    assert "torch.compile: error, so no speed: RuntimeError: no C compiler\n" in benched.out
    assert benched.statuses()["lean"] == "timed"


def test_a_wrong_count_of_work_costs_only_the_rate(bench):
    benched = bench("fine = kv.check(torch.mul, scale, work=kv.Work(flops=lambda D: 1 / (D - 64)))")

    assert "the count of flops in `work` gave no number: ZeroDivisionError" in benched.out
    assert (benched.report["speeds"][0]["flops"], benched.statuses()["fine"]) == (None, "timed")


def test_an_op_without_a_size_takes_one_from_the_command_line(bench):
    source = "bare = kv.check(lambda x: 2 * x, lambda x: x + x, {'x': '... D'}, grad=False, **CHEAP)"

    with pytest.raises(UsageError, match=r"bare has no named size.*`--dim \.\.\.=1024`.*kv\.Example"):
        bench(source, "D=32")
    (table,) = bench(source, "D=32", "...=5").report["speeds"]
    assert (table["size"], table["dims"], table["leading"]) == ("given", {"D": 32}, [5])


@pytest.mark.parametrize(
    ("dims", "keywords", "message"),
    [
        (["N=4"], None, "unknown dim 'N'.*B, D"),
        (["D=4", "D=8"], None, "gives D twice"),
        (["D=4,8", "B=1,2"], None, "only one --dim"),
        ([], "fine and fp32", "no check is left"),
    ],
)
def test_wrong_use(bench, dims, keywords, message):
    with pytest.raises(UsageError, match=message):
        bench(ONE, *dims, keywords=keywords)


@pytest.mark.parametrize("text", ["D", "D=", "=4", "D=0", "D=4,,8", "D=1e3", "D==4"])
def test_a_dim_that_cannot_be_read(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--dim", text])
    assert "as in D=4096" in capsys.readouterr().err


def test_without_a_gpu_nothing_is_run(write, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    assert main(["bench", write(ONE)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.startswith("kverify: bench needs a GPU")) == ("", True)


def test_a_random_op_is_timed_and_its_baseline_has_no_error(bench):
    benched = bench("""
        @kv.op(args={"x": "B D"}, dims={"B": [2], "D": [16]}, examples=MODEL, grad=False, **CHEAP)
        def noisy(x):
            return x + torch.randn_like(x)

        fine = kv.check(lambda x: (spend(2), x - torch.randn_like(x))[1], noisy)
    """)
    rows = benched.rows()

    assert (benched.status, rows["fine"]["forward"]["median"]) == (0, 2)
    assert rows["fine"]["errors"] == rows["eager PyTorch"]["errors"] == {}
