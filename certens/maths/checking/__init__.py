"""Proving stored radii again, for `certens verify`.

It has its own division of α, its own formulas for each noise and its own quadrature, and it searches for
nothing. It shares the concentration inequalities of `bounds`, and which balls contain which.
"""
