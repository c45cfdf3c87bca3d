import pytest

import kverify as kv


@pytest.fixture(scope="session")
def swept():
    """Runs a check in one dtype, and returns its entry in report.json."""

    def swept(kernel, reference, args, profile="quick", dtype="fp32", **settings):
        check = kv.check(kernel, reference, args, **{"grad": False, "compile_for": []} | settings)
        (result,) = check.run(profile=profile, dtype=dtype, seed=0).to_dict()["checks"]
        return result | {"findings": (result["failure"] or {}).get("findings", [])}

    return swept
