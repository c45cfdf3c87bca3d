"""Runs and observes Triton launches. The only folder that may touch Triton's private names.

`session` hands each launch to `launchers`. On the CPU it goes on to `binding`, `lowering` and `interpreter/`.
"""

from kverify._triton.autotune import USE_REAL_AUTOTUNER, forget_tunings, precompiling
from kverify._triton.coverage import Coverage
from kverify._triton.dry_launcher import Breakage
from kverify._triton.extents import Extent, Extents, ExtentSite
from kverify._triton.fake_cuda import ASKS_FOR_REAL, is_missing_from_the_stand_in
from kverify._triton.host_tensors import Place, set_place
from kverify._triton.launch_checks import GridTooLarge
from kverify._triton.launchers import (
    LOWERS_ON_GPU,
    Launches,
    SuiteLauncher,
    Tuned,
    limiting_lanes,
    measuring_extents,
    watching_lanes,
)
from kverify._triton.lowering import KernelSource, Lowered, remembering_launches
from kverify._triton.session import (
    STAND_IN_GENERATORS,
    building_context,
    import_context,
    interpret,
    interpret_suite,
    interpret_unrounded,
    watch,
    watch_dry,
)
from kverify._triton.source_override import overriding_source

__all__ = [
    "ASKS_FOR_REAL",
    "LOWERS_ON_GPU",
    "STAND_IN_GENERATORS",
    "USE_REAL_AUTOTUNER",
    "Breakage",
    "Coverage",
    "Extent",
    "ExtentSite",
    "Extents",
    "GridTooLarge",
    "KernelSource",
    "Launches",
    "Lowered",
    "Place",
    "SuiteLauncher",
    "Tuned",
    "building_context",
    "forget_tunings",
    "import_context",
    "interpret",
    "interpret_suite",
    "interpret_unrounded",
    "is_missing_from_the_stand_in",
    "limiting_lanes",
    "measuring_extents",
    "overriding_source",
    "precompiling",
    "remembering_launches",
    "set_place",
    "watch",
    "watch_dry",
    "watching_lanes",
]
