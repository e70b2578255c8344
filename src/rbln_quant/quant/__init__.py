"""Numerics: codes and scales, rounding, packing, the solver, and the modules that compute with them."""
