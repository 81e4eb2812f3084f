"""Build a model under many configs, to find which fields shape which tensors.

``steps`` has the order of the steps, and each of them fills the one record of ``record``.
"""
