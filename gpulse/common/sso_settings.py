"""Single sign-on settings: the proxy's headers, and the role of each group. They are read before Django is set up."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

ROLES = ("viewer", "operator", "admin")


@dataclass(frozen=True)
class SsoSettings:
    user_header: str  # both header names are in lower case
    groups_header: str | None = None
    default_role: str | None = "viewer"  # None admits only users whom a group or an admin has given a role
    group_roles: Mapping[str, str] = field(default_factory=dict)

    def role_for(self, groups: Iterable[str]) -> str | None:
        """Return the highest role that these groups give, or else the default role."""
        roles = [self.group_roles[group] for group in groups if group in self.group_roles]
        return max(roles, key=ROLES.index) if roles else self.default_role
