"""Copies of scattered blocks between paged caches."""
