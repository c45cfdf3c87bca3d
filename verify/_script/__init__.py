"""Writes one case as a stand-alone script, for a bug report."""
