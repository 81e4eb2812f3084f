"""What a valid checkpoint shows of its model: the roles of its tensors, its layers and ties, and its sizes."""
