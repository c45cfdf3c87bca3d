"""What each term of report.html means. The page shows a meaning wherever it uses the term."""

from kverify._core.results import RELATIVE_FLOOR

_RELATIVE = (
    f"|error| / |exact|. The divisor is at least its tolerance, and {RELATIVE_FLOOR:.0%} of the rms value."
)

STATUSES = {
    "passed": "Every compared tensor was within its tolerance, and no other fault was found.",
    "failed": "The kernel has a fault, or the check is too weak to show that it has none.",
    "xfailed": "The kernel fails, and only as its declared known faults say. That is not a pass.",
    "error": "The check could not be carried out, so it says nothing of the kernel.",
    "skipped": "The check was skipped, so it says nothing of the kernel.",
}
# By the headings of `formatting.METRICS`.
METRICS = {
    "cases": "The number of cases in which this tensor was compared.",
    "worst norm-rel": "The largest ‖kernel - exact‖ / ‖exact‖ of any case, against the reference in float64.",
    "its tolerance": "The norm-relative error that rounding could explain, in that same worst case.",
    "formula error": "The norm-relative error that is left with all the kernel's roundings removed.",
    "median norm-rel": "‖kernel - exact‖ / ‖exact‖ in a typical case.",
    "median tolerance": "The norm-relative error that rounding could explain in a typical case.",
    "used": "The most that a case took of its tolerance, beyond the last rounding. Above 100% it fails. One "
    "wrong element can do that while the norm of the error is within its tolerance.",
    "by test": "The test that used most of the tolerance: that of the worst element, the rms error, the "
    "bias, the offset, the scale of the row, the kernel's own roundings, or the formula.",
    "met": "The tightest precision met. rounded: the exact result, rounded. fused: as if computed in fp32 "
    "and rounded once. eager: as if rounded after each op. distribution: it is random, and was judged by "
    "statistics alone.",
    "loose": "The share of elements whose tolerance exceeds their value, in the case where it was largest. "
    "The test of single elements would pass a 0 there.",
    "max abs": "The largest |error| of an element.",
    "mean abs": "The mean |error| of the elements, in the worst case.",
    "max rel": f"The largest of an element's {_RELATIVE}",
    "mean rel": f"In the worst case, the mean of an element's {_RELATIVE}",
    "max ulps": "The largest error in ulps: steps of the tensor's dtype, taken at the exact value or at its "
    "tolerance if that is larger.",
    "p99 ulps": "The error in ulps that 99% of the elements are within, in the worst case.",
    "p50 ulps": "The error in ulps that half of the elements are within, in the worst case.",
    "bias": "The signed relative error, in the worst case. A negative one is toward zero.",
    "|got|": "The mean magnitude of the kernel's values, in the case where it was largest.",
    "|exact|": "The mean magnitude of the exact values, in the case where it was largest.",
}
# By the labels in a failure's message.
DETAILS = {
    "smallest case": "The failing case, with its sizes, layouts and values made as plain as they can be.",
    "error": "How far the tensor is from the exact one in this case, or what was raised.",
    "worst element": "The element that uses most of its tolerance, with the exact value and that tolerance.",
    "cause": "The formula, if the kernel is wrong even with its roundings removed. Else its rounding.",
    "lines": "The source lines whose rounding causes the error: each one's share, and its error alone.",
    "also wrong": "The other tensors that are wrong in this case.",
    "pattern": "What the wrong elements have in common. It may come from a larger case.",
    "passes when": "Each single change to this case under which the failure is gone.",
    "changes tried": "The case was run again with one thing changed at a time.",
    "draws": "With its random numbers forced, a kernel with dropout is compared value by value.",
    "evidence": "The fresh calls that proved the difference, and the chance of a false alarm from them.",
    "replay": "The command that runs this one case again.",
}
# By the headings of `speeds.cells_of`.
SPEEDS = {
    "ms": "The GPU's time: the median, then the 20th and 80th percentile against it.",
    "speed": "That of the fastest implementation is 1.",
    "host ms": "The CPU's time to queue the call. Where it exceeds the GPU's, launches bound a loop.",
    "TFLOP/s": "The forward pass's arithmetic, over its time.",
    "GB/s": "The bytes that the forward pass must move, over its time.",
    "MiB": "The peak of memory beyond the inputs.",
    "error": "The largest norm-relative error of any output, or of any gradient, against float64.",
}
OTHERS = {
    "histogram": "How many elements of all cases have each error, from half an ulp to over 1024. An ulp is "
    "one step of the tensor's dtype. The heights are logarithmic.",
    "tolerance": "The error that rounding could cause in a correct kernel. It is derived for each element.",
    "declared": "What the check itself says, to restrict the sweep or to loosen the tolerance.",
    "tolerance by hand": "atol and rtol replace the derived tolerance, and the formula is not judged.",
    "forward only": "No gradient was checked.",
    "loose tolerance": "Where a tolerance exceeds its value, the test of single elements would pass a 0.",
    "comparisons": "A case may lack a tensor, as under no_grad, or have no finite result to compare with.",
    "never ran": "What no case executed, such as kernel lines. The verdict says nothing of it.",
    "unreached": "Kernel lines, autotune configs, second loop trips and second programs that no case ran.",
    "limit": "A size from which the kernel breaks, as when an int32 offset wraps.",
    "coverage": "Each size, layout, kind of values and option that was compared, with its number of cases.",
    "a failing case": "It stands at its norm-relative error. Where that is within the tolerance and another "
    "test failed, it stands at the tolerance times the share that the test used.",
    "not run": "The check does not have this dtype, or the run left it out.",
    "NaN": "The error is NaN or infinite, as it is if one of the kernel's values is.",
}
TERMS = {"status": STATUSES, "metric": METRICS, "detail": DETAILS, "speed": SPEEDS, "other": OTHERS}
