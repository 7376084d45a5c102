"""The ways to run a model. `table.py` lists them, and `check.py` is what each must pass."""
