"""Orders 1 and 2, which only Gaussian noise has: bounds on the moments of the misses, and their solvers."""
