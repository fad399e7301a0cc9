"""API routes for nodes' keys: making the install commands, revoking a key, and approving a takeover of a name."""

from datetime import datetime, timedelta
from typing import Literal

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from django.utils import timezone
from ninja import Query, Router, Status
from pydantic import BaseModel, Field

from fleet import enrolment, installer
from fleet.exporters import NodeExists
from fleet.models import Node
from gpulse.core.api.accounts import TokenSpec, new_token
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.middleware.audit_middleware import set_audit_detail
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.core.stored_settings import StrictModel

router = Router(tags=["access"])
_TOKEN_LIFETIME = timedelta(days=7)


class TakeoverOut(BaseModel):
    id: str
    address: str
    asked_at: datetime
    approved: bool


class NodeKeyOut(BaseModel):
    name: str
    state: Literal["valid", "revoked", "none"]
    revoked_at: datetime | None
    enrolled_from: str | None
    last_seen: datetime | None
    retired: bool
    takeover: TakeoverOut | None  # a machine that has asked for this name


class TakeoverApproval(StrictModel):
    takeover: str = Field(pattern="^[0-9a-f]{64}$", description="Its id, from /node-keys")


class InstallOptions(StrictModel):
    may_replace_nodes: bool = False


class InstallCommands(BaseModel):
    token_name: str
    expires_at: datetime | None
    bare_machine: str
    many_machines: str
    installed: str


def describe_key(node: Node) -> NodeKeyOut:
    asked_at = node.rival_asked_at
    takeover = {"id": node.rival_digest, "address": node.rival_address, "approved": node.rival_approved}
    return NodeKeyOut(
        name=node.name,
        state="revoked" if node.key_revoked_at else "valid" if node.encrypted_key else "none",
        revoked_at=node.key_revoked_at,
        enrolled_from=node.enrolled_from or None,
        last_seen=node.last_seen,
        retired=node.is_retired,
        takeover=TakeoverOut.model_validate(takeover | {"asked_at": asked_at}) if asked_at else None,
    )


def all_keys() -> list[NodeKeyOut]:
    return [describe_key(node) for node in Node.objects.defer("packed_report")]


@router.get("/node-keys", response=Page[NodeKeyOut])
def list_node_keys(request: HttpRequest, window: Query[Pagination]) -> Page[NodeKeyOut]:
    """List the key of every node, including retired nodes."""
    require(request, Role.ADMIN)
    return window.paginate_rows(Node.objects.defer("packed_report"), describe_key)


@router.delete("/node-keys/{name}", response={204: None})
def revoke_node_key(request: HttpRequest, name: str) -> Status[None]:
    """Revoke a node's key. The node and its history stay, but it cannot enrol again until an admin approves it."""
    require(request, Role.ADMIN)
    enrolment.revoke_key(get_object_or_404(Node, name=name), timezone.now())
    return Status(204, None)


@router.post("/node-keys/{name}/approve", response={204: None})
def approve_node_key(request: HttpRequest, name: str, approval: TakeoverApproval) -> Status[None]:
    require(request, Role.ADMIN)
    node = get_object_or_404(Node, name=name)
    if not enrolment.approve_takeover(node, approval.takeover):
        raise NodeExists("that is not the machine that last asked for this name")
    set_audit_detail(request, f"for the machine at {node.rival_address}")
    return Status(204, None)


@router.post("/node-commands", response={201: InstallCommands})
def add_node_commands(request: HttpRequest, invitation: InstallOptions | None = None) -> Status[InstallCommands]:
    """Create an agent token that lasts a week, and return the commands that enrol machines with it."""
    require(request, Role.ADMIN)
    return Status(201, make_install_commands(request, invitation or InstallOptions()))


def make_install_commands(request: HttpRequest, options: InstallOptions) -> InstallCommands:
    name = f"add-node-{timezone.now():%Y%m%d-%H%M%S}"
    spec = TokenSpec(name=name, role=Role.AGENT, expires_in=_TOKEN_LIFETIME, **dict(options))
    token, server = new_token(request, spec), installer.server_url(request)
    return InstallCommands(
        token_name=name,
        expires_at=token.expires_at,
        bare_machine=installer.install_command(server, token.token),
        many_machines=installer.ssh_install_command(server, token.token),
        installed=installer.run_command(server, token.token),
    )
