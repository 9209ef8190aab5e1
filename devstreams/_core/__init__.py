"""Streams, events and the rules that every feature shares. It imports no feature."""
