"""How the checker learns what a program does: operators, our calls and Python methods."""
