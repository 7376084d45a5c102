"""Tallies in, certificates out: no models, no files, no printing."""
