"""Readers of the files that hold kernels. Each gives a `Description`."""
