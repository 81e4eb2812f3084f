"""A worker is a second pytest process that runs items on request. Here are both sides, and their messages."""
