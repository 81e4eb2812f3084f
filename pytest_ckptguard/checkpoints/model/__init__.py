"""Describes the model in a valid checkpoint: the roles of its tensors, its layers, its ties and its sizes."""
