"""`--baseline`, with checks that all pass."""

import pytest

KERNELS = """
def precise(x):
    return torch.sigmoid(x.float()).to(x.dtype)

def sloppy(x):
    return 1 / (1 + torch.exp(-x))

settings = dict(args={"x": "D"}, dims={"D": [512, 1000]}, values=["normal"], grad=False)
test_first = kv.check(precise, sloppy, dtypes=["bf16"], **settings)
test_second = kv.check(**checked(double))
"""


@pytest.fixture
def file(project):
    file = project.write("test_kernels.py", KERNELS)
    assert project.run(".", "--report=old").status == 0
    return file


def test_an_error_that_has_grown_fails_the_run(project, file):
    assert project.run(".", "--baseline=old").status == 0
    file.write_text(file.read_text().replace("check(precise", "check(sloppy"))
    ran = project.run(".", "--baseline=old", "--report=old")
    assert ran.status == 1
    assert set(project.statuses("old").values()) == {"passed"}
    assert "test_first" in ran.out.rpartition("2 passed")[2]


def test_a_check_that_is_gone_fails_the_run(project, file):
    file.write_text(file.read_text().replace("test_first =", "# "))
    for ran in (project.run(".", "--baseline=old"), project.pytest("--kverify-baseline=old")):
        assert ran.status == 1
        assert "test_first" in ran.out


@pytest.mark.parametrize("narrowing", ["-ksecond", "--dtype=fp32", "--shard=2/2"])
def test_a_check_that_was_left_out_on_purpose_is_not_gone(project, file, narrowing):
    assert project.run(".", "--baseline=old", narrowing).status == 0


def test_the_projects_baseline_does_not_hold_a_run_of_one_file_to_the_rest(project, file):
    project.write("pyproject.toml", "[tool.kverify]\nbaseline = 'old'\ntargets = ['test_other.py']")
    project.write("test_other.py", "test_third = kv.check(**checked(double))")
    assert project.run("test_other.py").status == 0
    assert project.pytest("test_other.py").status == 0
    assert project.run().status == 1
    assert project.run("--baseline=").status == 0
