"""Proving stored radii again, for `certens verify`.

It divides α and hands each bound its share and its sample count by itself, has its own formulas for each
noise and its own quadrature, and searches for nothing. It shares the concentration inequalities, and takes on
trust which balls contain which and their `scales`, as a run does not store its subspaces.
"""
