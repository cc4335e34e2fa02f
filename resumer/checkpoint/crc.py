"""The checksum of TensorFlow's files: its checkpoints, and TensorBoard's events."""

import google_crc32c


def masked(data: bytes | memoryview) -> int:
    checksum = google_crc32c.value(bytes(data))  # older releases take no memoryview
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
