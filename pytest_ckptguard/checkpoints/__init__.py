"""Turns a valid checkpoint into cases, gives them to a loader, and judges what it does."""
