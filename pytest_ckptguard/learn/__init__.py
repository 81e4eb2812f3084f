"""Learn a family's contract from its valid checkpoint, its references and transformers.

``family`` is the way in. Where transformers knows the architecture, ``survey`` builds it under many configs and
``from_survey`` fits formulas to what was built. Otherwise ``from_samples`` states what the checkpoints alone support.
"""
