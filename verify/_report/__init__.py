"""Results, and their forms: the terminal and report.json. Imports no torch."""
