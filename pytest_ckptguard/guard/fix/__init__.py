"""The fixer: turn the boundary's asserts into raises. ``ast`` finds each, and libcst rewrites that statement alone."""
