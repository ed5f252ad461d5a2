"""Damages a directory's chunks, records and files. Every checksum passes, so that the damage is parsed.

NUMBA_BOUNDSCHECK=1 python -m tests.ingest.tsdb.fuzz DIRECTORY ROUNDS [SEED]
"""

import collections
import itertools
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numba
import numpy as np

from promlake.common.arrays import offsets_of
from promlake.common.jit import helper
from promlake.ingest.history.span import EVER
from promlake.ingest.history.tsdb import binary, head_chunks, index, log, records
from promlake.ingest.history.tsdb.binary import checksum_of, has_checksum, padded
from promlake.ingest.history.tsdb.chunks import decode_chunks
from tests.ingest.fuzz import damaged
from tests.ingest.tsdb.directories import requests_for

PATH = Path("fuzzed")


@helper
def any_checksum(data, start, end, checksum_at):
    return has_checksum(data, start, end, checksum_at) or True


def accept_every_checksum():
    for module in (binary, head_chunks, index, log):
        module.has_checksum = any_checksum
    for module in (binary, index):
        module.checksum_of = lambda data, size_bytes, _: (checksum_of(data, size_bytes, 0), mock.ANY)[1]


def chunks_of(source):
    batches = (batch for path in source.glob("chunks_head/*") for batch in head_chunks.read_head_chunks(path))
    return sorted(chunk for batch in batches for chunk in batch.contents.to_pylist() if any(chunk))


def records_of(source):
    """By type."""
    found = collections.defaultdict(list)
    for segment in log.segments_of(source / "wal", print):
        for batch in log.read_records(segment, range(256), True, print):
            for start, end in itertools.pairwise(batch.offsets):
                found[batch.data[start]].append(batch.data[start : min(end, start + 2000)].tobytes())
    return list(found.values())


def damage_chunk(chunk, rng, report):
    chunk = bytes([rng.choice([chunk[0], rng.randrange(8)])]) + damaged(chunk[1:], rng)
    decode_chunks(padded(chunk), *np.array([[0], [len(chunk)], [0]]), EVER, PATH, report)


def damage_record(record, rng, report):
    record = bytes([rng.choice([record[0], rng.randrange(12)])]) + damaged(record[1:], rng)
    batch = log.Records(PATH, padded(record), offsets_of(np.array([len(record)])))
    for parse in (records.series_in, records.tombstones_in, records.descriptions_in, records.points_in):
        parse(batch, report)


def damage_file(folder, rng, report):
    path = rng.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
    content = path.read_bytes()
    path.write_bytes(damaged(content.rstrip(b"\0"), rng))
    for damage in requests_for(folder)[1]:
        report(damage)
    path.write_bytes(content)


def small_directories(source, folder):
    """A block with tombstones, and the head."""
    blocks = [path.parent for path in source.glob("*/tombstones") if path.stat().st_size > 9]
    block = min(blocks, key=lambda block: (block / "index").stat().st_size)
    shutil.copytree(block, folder / "block" / block.name)
    for name in ("wal", "wbl", "chunks_head"):
        shutil.copytree(source / name, folder / "head" / name)
    for path in folder.glob("head/chunks_head/*"):  # Their padding would now pass for chunks.
        path.write_bytes(path.read_bytes().rstrip(b"\0"))
    return [folder / "block"] * 3 + [folder / "head"]


def main(source, rounds, seed=1):
    assert numba.config.BOUNDSCHECK
    accept_every_checksum()
    chunks, logged = chunks_of(source), records_of(source)
    rng, outcomes = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        directories = small_directories(source, Path(folder))
        for harm, choose, times in [
            (damage_chunk, lambda: rng.choice(chunks), 30),
            (damage_record, lambda: rng.choice(rng.choice(logged)), 30),
            (damage_file, lambda: rng.choice(directories), 1),
        ]:
            for _ in range(rounds * times):
                reports = []
                harm(choose(), rng, reports.append)
                outcomes[f"{harm.__name__}, {'named' if reports else 'read'}"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
