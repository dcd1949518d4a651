"""Seeds as pure functions of counters."""

import hashlib


def derive_seed(*counters: int | str) -> int:
    """A 63-bit seed. Hashing keeps (1, 2) and (2, 1) apart, which adding would not."""
    digest = hashlib.blake2b(repr(counters).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
