"""Maps the name or address by which a platform knows a machine to the gpulse node."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from fleet.models import Node
from gpulse.clients.platforms.base import InstanceMember


class NodesByName(dict[str, Node]):
    @classmethod
    def of(cls, nodes: Iterable[Node]) -> "NodesByName":
        return cls({node.name: node for node in nodes})

    def of_member(self, member: InstanceMember) -> Node | None:
        """Return the node that runs this rank.

        A platform may give its full name, its short name or only its address.
        """
        name = (member.node or "").lower()
        if found := self.get(member.node or "") or self.get(name.partition(".")[0]):
            return found
        matches = {node for alias in (name, member.node_address) if alias for node in self._by_alias.get(alias, ())}
        return matches.pop() if len(matches) == 1 else None

    @cached_property
    def _by_alias(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.values():
            if host := node.report.host if node.report else None:
                for alias in ((host.hostname or "").lower(), *host.addresses):
                    found[alias].append(node)
        return found
