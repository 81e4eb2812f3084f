"""``Checkpoint``, and the formats: how each is read and written, and the rules that a file of it can break."""
