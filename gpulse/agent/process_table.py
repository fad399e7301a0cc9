"""The host's processes, kept fresh at a cost that does not grow with their number."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator

from gpulse.agent.procfs import Process, ProcFs

REREAD_PER_SCAN = 200
_YOUNG_SCANS = 3


class ProcessTable:
    """A new process is read at once, and again while it is young and likely to exec. The rest take turns."""

    def __init__(self, proc: ProcFs) -> None:
        self._proc = proc
        self._turns: deque[int] = deque()
        self._young: deque[set[int]] = deque(maxlen=_YOUNG_SCANS)
        self._listed: set[int] = set()
        self._children: dict[int, list[int]] | None = None
        self.processes: dict[int, Process] = {}
        self.changed: set[int] = set()  # new, different or gone in the last scan

    def scan(self, watched: Collection[int]) -> None:
        """`watched` are always read, with their ancestors."""
        listed = self._proc.pids()
        new, gone = listed - self._listed, self._listed - listed
        if not self._turns:
            self._turns.extend(listed)
        turn = [self._turns.popleft() for _ in range(min(REREAD_PER_SCAN, len(self._turns)))]
        lineage = {ancestor.pid for pid in watched for ancestor in self.ancestors(pid)}
        self.changed = set()
        for pid in new.union(gone, turn, watched, lineage, *self._young):
            process = self._proc.process(pid) if pid in listed else None
            if process != self.processes.get(pid):
                self.changed.add(pid)
                self._children = None
                if process:
                    self.processes[pid] = process
                else:
                    del self.processes[pid]
        self._young.append(new if self._listed else set())
        self._listed = listed

    def ancestors(self, pid: int) -> Iterator[Process]:
        """The parent first."""
        seen = {pid}  # entries read at different times can form a loop once pids are reused
        process = self.processes.get(pid)
        while process and process.parent not in seen and (process := self.processes.get(process.parent)):
            seen.add(process.pid)
            yield process

    def family(self, pid: int, without: Collection[int] = ()) -> set[int]:
        """A process and its descendants, leaving out the branches that start at `without`."""
        if self._children is None:
            self._children = defaultdict(list)
            for process in self.processes.values():
                self._children[process.parent].append(process.pid)
        found, waiting = {pid}, [pid]
        while waiting:
            children = {child for child in self._children.get(waiting.pop(), ()) if child not in without} - found
            found |= children
            waiting += children
        return found
