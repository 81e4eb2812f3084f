"""The processes that run twins and checkpoint items, and how they are controlled."""
