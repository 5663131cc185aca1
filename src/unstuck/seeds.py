"""Randomness is keyed by what it is for, never by batch order, so that a run can be split or resumed."""

from hashlib import blake2b


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on the key alone, in every process."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
