"""The fault catalogue: which cases a valid checkpoint gives, and how each is written."""
