"""What the checker knows of order and of memory, and the verdicts that follow."""
