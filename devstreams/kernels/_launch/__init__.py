"""Checks the arguments of a loaded kernel, and queues it."""
