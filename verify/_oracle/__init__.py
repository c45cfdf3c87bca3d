"""The float64 oracle: the exact result of a reference, and the noise that honest rounding adds to it."""
