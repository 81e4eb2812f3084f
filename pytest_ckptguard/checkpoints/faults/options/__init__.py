"""The group ``options``: tiny siblings of a model, each with one option changed, and what transformers computes."""
