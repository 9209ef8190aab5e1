"""Copies of many tensors in one call."""
