"""Proving stored radii again, for `certens verify`.

It has its own division of α, its own formulas for each noise and its own quadrature, and it searches for
nothing. It shares the concentration inequalities of `bounds`, and takes on trust which balls contain which
and their `scales`, as a run does not store its subspaces.
"""
