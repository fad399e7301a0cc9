"""The lengths of time that history is kept in, and its own columns. Apart from the store, for code with no database."""

WINDOW_MS = 600_000  # the length of a raw block, and the step of a rollup
DAY_MS = 86_400_000  # the greatest length of a rollup block

RAW = 0  # the step of a raw block
AT, RUN, SEQUENCE = "_at", "_run", "_sequence"
FIRST, LAST = "_first", "_last"  # in a rollup: the seconds into its window of its first and last point
PEAK = ":max"
