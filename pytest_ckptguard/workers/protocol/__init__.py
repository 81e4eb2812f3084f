"""All that pytest's own process and a worker share: typed messages, and how they name a test."""
