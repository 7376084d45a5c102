"""Robustness certificates for smoothed classifiers and their ensembles."""

__version__ = "0.1.0"
