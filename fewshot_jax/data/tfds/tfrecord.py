"""TFRecord files read by row, without TensorFlow."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

# A record is its length in 8 bytes, a checksum of that in 4, its content, and a checksum in 4.
_BEFORE, _AFTER = 12, 4


class TFRecords:
    """The records of these shards, in order."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self.shards, places = shards, []
        for number, shard in enumerate(shards):
            start, end = 0, shard.stat().st_size
            with shard.open("rb") as file:
                while start < end:
                    file.seek(start)
                    length = int.from_bytes(file.read(8), "little")
                    places.append((number, start + _BEFORE, length))
                    start += _BEFORE + length + _AFTER
            if start != end:
                raise ValueError(f"{shard.name} is cut off")
        self.places = np.array(places, np.int64).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self.places)

    def __getitems__(self, rows: list[int]) -> list[bytes]:
        records = []
        for number, places in itertools.groupby(self.places[rows].tolist(), lambda place: place[0]):
            with self.shards[number].open("rb") as file:
                for _, start, length in places:
                    file.seek(start)
                    records.append(file.read(length))
        return records
