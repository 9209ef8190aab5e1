"""`timeline`: an observer that times each stream's work, and the figures made from that."""
