"""The ways to move the bytes of one layout."""
