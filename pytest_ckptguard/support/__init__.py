"""Small modules that every part of the package may use."""
