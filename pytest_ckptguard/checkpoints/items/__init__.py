"""The tests that the checkpoint markers make. Both pytest's own process and the workers use them."""
