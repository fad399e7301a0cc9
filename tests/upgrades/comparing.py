def losses(before, after, path=""):
    """Where `after` no longer says what `before` did. It may have more fields, but not more items."""
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            loss
            for name, value in before.items()
            for loss in (losses(value, after[name], f"{path}/{name}") if name in after else [f"{path}/{name} is gone"])
        ]
    if isinstance(before, list) and isinstance(after, list):
        if len(before) != len(after):
            return [f"{path} had {len(before)} items, and has {len(after)}"]
        return losses(dict(enumerate(before)), dict(enumerate(after)), path)
    if isinstance(before, float) and isinstance(after, float) and abs(before - after) < 0.0015:
        return []  # means are given to three places, and the order of a sum can change the last
    return [] if before == after else [f"{path} was {before!r:.200}, and is {after!r:.200}"]
