"""The source guard: resolve the boundary, scan it, and fix it. It reads source and never imports it."""
