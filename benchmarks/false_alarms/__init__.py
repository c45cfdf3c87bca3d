"""How often a correct kernel fails, over many seeds."""
