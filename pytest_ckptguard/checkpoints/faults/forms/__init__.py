"""The group ``forms``: the same model as it is also published. A loader may decline a form, but never misread it."""
