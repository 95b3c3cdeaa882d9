"""Seeds made from content, so that a photo or a question gets the same random numbers in any batch."""

import hashlib


def seed_from(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
