"""The fields of config.json, checked as they are read."""

from zoo.errors import CheckpointError


class Config:
    def __init__(self, fields):
        self._fields = fields

    def size(self, name, default=None):
        size = self._field(name, int, default)
        if size < 1:
            raise CheckpointError(f"config.json: {name} must be positive, not {size}")
        return size

    def divisor(self, name, of):
        size = self.size(name)
        if self.size(of) % size:
            raise CheckpointError(f"config.json: {name} ({size}) does not divide {of} ({self.size(of)})")
        return size

    def flag(self, name, default):
        return self._field(name, bool, default)

    def text(self, name):
        return self._field(name, str)

    def _field(self, name, kind, default=None):
        value = self._fields.get(name)
        if value is None:
            value = default
        if type(value) is not kind:  # isinstance would take True for an int
            raise CheckpointError(f"config.json: {name} must be of type {kind.__name__}, not {value!r}")
        return value
