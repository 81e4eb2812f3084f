"""The tests that the markers make: twins and checkpoint items. Both pytest's own process and the workers use this."""
