"""Snapshots: small JSON records of a real model's configs, names, dtypes and shapes, without its values."""

from pytest_ckptguard.checkpoints.snapshots.record import Recording, take_snapshot
from pytest_ckptguard.checkpoints.snapshots.snapshot import Snapshot, is_snapshot, read_snapshot

__all__ = ["Recording", "Snapshot", "is_snapshot", "read_snapshot", "take_snapshot"]
