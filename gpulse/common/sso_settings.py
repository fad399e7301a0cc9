"""How a proxy that signs people in names them, and which roles they get. It is read before Django is set up."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

ROLES = ("viewer", "operator", "admin")


@dataclass(frozen=True)
class SsoSettings:
    user_header: str  # in lower case, like the next
    groups_header: str | None = None
    default_role: str | None = "viewer"  # None lets in only those whom a group or an admin has given a role
    group_roles: Mapping[str, str] = field(default_factory=dict)

    def role_for(self, groups: Iterable[str]) -> str | None:
        roles = [self.group_roles[group] for group in groups if group in self.group_roles]
        return max(roles, key=ROLES.index) if roles else self.default_role
