"""`fork`, `Branch` and `StreamList`: overlap on side streams."""
