"""Models and inputs in, certificates out."""
