"""Compiles Triton functions, for archives and for our own use."""
