"""Units of memory, and the formatting of sizes."""

MIB = 2**20
GIB = 2**30


def gib(size_bytes: float) -> float:
    return round(size_bytes / GIB, 2)


def describe_size(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.1f} GiB" if abs(size_bytes) >= GIB else f"{size_bytes / MIB:.0f} MiB"
