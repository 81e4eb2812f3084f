"""The worker: a second pytest process, which runs the items that it is sent."""
