"""Learn a family's contract from its valid checkpoint, its references and a builder.

``family`` is the way in, and ``entries`` has what is learned. Where a builder knows the model, ``survey`` builds it
under many configs and ``from_survey`` fits formulas to what was built. ``from_formats`` has the conventions of GGUF
and PEFT. Those are proved. What ``from_samples`` infers from the checkpoints alone is only proposed.
"""
