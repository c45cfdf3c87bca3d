"""Plants one fault at a time in the Triton source behind a check, to see which ones the check would miss."""
