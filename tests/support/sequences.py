"""Packed rows, given as runs of an id and a length, and lists of keys."""

import itertools

import numpy as np


def segment_ids(*rows):
    return np.stack([np.repeat(*np.array(runs, np.int32).T) for runs in rows])


def sequences(ids):
    """The row, first token and length of each run that is not padding."""
    for row, line in enumerate(ids):
        first = 0
        for number, run in itertools.groupby(line):
            length = len(list(run))
            if number != -1:
                yield row, first, length
            first += length


def lists(batch, length, keys, slots):
    """With repeats, slots out of range, a key that all share, and a row with no key."""
    indices = np.random.default_rng(slots).integers(-2, keys + 2, (batch, length, slots))
    indices[..., 0], indices[:, -1, -2:], indices[:, 0] = 0, [2**31 - 1, -(2**31)], -1
    return indices
