"""From models and inputs to tallies."""
