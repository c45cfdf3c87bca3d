"""The numbers that decide a verdict, each with its source. docs/tolerances.md has the rules that use them.

"Fitted" means set on the correct and the faulty kernels of `benchmarks/`: a change needs those run again.
"""

from kverify._torch.formats import FP32_EPS

# The formula.
FORMULA_RELATIVE = 1e-5  # between a constant of six digits (5e-6), which passes, and a fault of 1e-4
FORMULA_FLOOR = 1e-8  # of a row's rms: the root of float64's epsilon, for terms that cancel in it
FORMULA_VISIBLE = 1e-4  # norm-relative: a pass with more error than this shows only that the limit is wide
SIX_DIGITS = 5e-6  # the most that a constant errs by, relatively, if it is written to six digits
CONSTANTS_MARGIN = 3  # fitted: two runs move the constants in only two of all directions
UNFAITHFUL = 4  # fitted, times the real run's error: more than that comes from the unrounded run itself
SUITE_ZERO = 1e-12  # in a project's own test: what float64 leaves of terms near 1 that cancel

# Rounding at the scale of a row, in epsilons. One rounding errs by up to 0.5, with an rms of about 0.2.
ROW_WORST = 1.5  # three roundings
ROW_RMS = 0.35  # the same, added in squares
ROW_BIAS = 0.04  # fitted: a truncation has about 0.3
ROW_SIGMA = 0.15  # fitted: the noise that stands for one more rounding. More would hide a truncation
ROW_SPARE = 0.8  # for the worst element, beside 8 of those sigmas: 6 times the rms of three roundings
LEAST_EPS = 5e-6  # stands in for fp32's, so that an error of 1e-5 is no fault
ROW_ALIKE = 1.25  # two roundings at their worst: that of a value which a row shares errs alike in all of it
OWN_UNIT = 2.5  # times the error of accepted roundings: ROW_RMS then allows about as much again
ROW_PASSES_BELOW = 0.85  # fitted: nearer to the limit, noise samples give a truer share

# The three tests against noise samples. tests/judge/test_calibration.py holds their rates.
SIGMAS = 8.0  # fitted: normal errors need 6 in a billion elements, and a sampled sigma errs too
RMS_MARGIN = 1.5  # a correct kernel may round about twice as often as the reference has ops
CHANCE = 3  # standard errors of a mean over the elements
BIAS_SIGMAS = 6.0  # fitted, for the spread of the samples' own bias
BIAS_FLOOR = 0.25  # fitted, in sigmas: a truncation has over 1
BIAS_FLOOR_FP32 = 1.0  # a GPU's approximate functions are biased by about their error, which only fp32 shows
ROUNDED = 0.55  # ulps: the last rounding, and the fp32 error that can flip it
# A GPU flushes numbers below 2^-126, also in steps of a kernel's own that no noise sample has, and later
# factors can enlarge that loss.
LEAST_STEP = 2.0**-100

# (noise samples, threshold), fitted: a tensor passes after 8 samples if it uses at most 70% of its tolerance,
# and so on. Few samples can overrate a sigma, so the early stages need room to spare.
STAGES = ((8, 0.7), (24, 0.85), (64, 1.0))
# In a large tensor, a row's median stands in for more samples. So few underrate a sigma more often than not.
COSTLY_STAGES = ((2, 1.0), (4, 1.0), (8, 0.85), *STAGES[1:])
RETRY_SAMPLES = 192  # a last stage for a near miss, where samples are cheap
RETRY_BELOW = 2  # times the tolerance
CLEAR_FAILURE = 4  # fitted, times the tolerance: too much for more samples to turn into a pass
CLEAR_MEAN_FAILURE = 2  # the same for the tests that average over many elements
FAR_MORE = 4  # fitted, times the noise: more than chance makes of two sets of samples that have the same
CLOSE = 4  # fitted, in epsilons of an element and its row's mean size: enough for a single call to pass
RESIDUE = 1e-9  # of a tolerance: what float64 errs by, which has 2^-32 of the noise that fp32 is given

# The noise.
# A step sees the noise this many times enlarged. A flip that a correct kernel makes once in a million
# elements, at 5 sigma, then shows in a few dozen samples.
STEP_GAIN = 4
FLUSHED = 2.0**-120  # fp32's smallest normal number, with room for a scale that a kernel applies first
# A kernel may apply a softmax scale, as 1 / sqrt(64), on the other side of a matmul operand's rounding.
# That moves the operand towards underflow, or overflow, by up to about this factor.
OPERAND_SCALE = 8
ROUTE = 8  # fitted: roundings in a row, over which a kernel's backward pass may part from autograd's
STEEP_LOGITS = 0.5  # fitted: past this much noise in its logits, a softmax or a sigmoid is a step
WIDE_SUM_ERROR = 2.0**-7  # bf16's epsilon: from this error in a sum, outputs get samples of their own

# Sums in fp32, as shares of the running sum.
SUM_RANDOM = FP32_EPS / 4  # the rms of one rounding, over a binade
SUM_ONE_WAY = FP32_EPS / 32  # fitted on an H100, whose tensor cores round each step toward zero
# Small terms that repeat after large ones can each lose half an eps of the whole sum. That is 6 times this,
# which the rms test still allows where all results err alike.
SUM_LATE = FP32_EPS / 12
SUM_APART = 1.5  # fitted, times the shared drift: each sum's own, which a ratio of sums keeps

# Fourier transforms, as shares of a transform's rms.
TWIDDLE = 2 * FP32_EPS  # for each stage: an angle of up to 2 pi in fp32, and a GPU's sine of it
DIRECT_TERMS = 4096  # the longest transform that a kernel would compute as one matmul
STAGED_OPERANDS = 0.5  # in epsilons: three stages that each round their data and their twiddles, by 0.2

# Sums of fp8 products on Hopper, which keep 13 bits.
FP8_TERMS = 128  # after so many, DeepSeek-V3's matmul adds in fp32
FP8_RANDOM = 2.0**-13  # of the running sum, for FP8_TERMS terms. Fitted to the CPU runner's rule
FP8_GROWTH = 0.7  # the power of the number of terms with which that grows, fitted likewise
FP8_ONE_WAY = 2.0**-17  # of the sum, for each term: 2^-19 to 2^-15 where all have one sign
