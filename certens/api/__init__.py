"""What a Python program calls: `certify`, `predict`, `load_run`, and their result."""
