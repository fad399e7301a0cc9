"""Nodes' keys in /api/v1: handing out the command that gets one, revoking one, and approving a takeover."""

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
from gpulse.core.api.pagination import Page, Window
from gpulse.core.middleware.audit_middleware import note
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.core.stored_settings import Strict

router = Router(tags=["access"])
_TOKEN_LIFETIME = timedelta(days=7)


class Takeover(BaseModel):
    id: str
    address: str
    asked_at: datetime
    approved: bool


class NodeKey(BaseModel):
    name: str
    state: Literal["valid", "revoked", "none"]
    revoked_at: datetime | None
    enrolled_from: str | None
    last_seen: datetime | None
    retired: bool
    takeover: Takeover | None  # a machine that has asked for this name


class Approval(Strict):
    takeover: str = Field(pattern="^[0-9a-f]{64}$", description="Its id, from /node-keys")


class Invitation(Strict):
    may_replace_nodes: bool = False


class Commands(BaseModel):
    token_name: str
    expires_at: datetime | None
    bare_machine: str
    many_machines: str
    installed: str


def describe_key(node: Node) -> NodeKey:
    asked_at = node.rival_asked_at
    takeover = {"id": node.rival_digest, "address": node.rival_address, "approved": node.rival_approved}
    return NodeKey(
        name=node.name,
        state="revoked" if node.key_revoked_at else "valid" if node.encrypted_key else "none",
        revoked_at=node.key_revoked_at,
        enrolled_from=node.enrolled_from or None,
        last_seen=node.last_seen,
        retired=node.is_retired,
        takeover=Takeover.model_validate(takeover | {"asked_at": asked_at}) if asked_at else None,
    )


def all_keys() -> list[NodeKey]:
    return [describe_key(node) for node in Node.objects.defer("packed_report")]


@router.get("/node-keys", response=Page[NodeKey])
def list_node_keys(request: HttpRequest, window: Query[Window]) -> Page[NodeKey]:
    """Every node, retired ones too."""
    require(request, Role.ADMIN)
    return window.of_rows(Node.objects.defer("packed_report"), describe_key)


@router.delete("/node-keys/{name}", response={204: None})
def revoke_node_key(request: HttpRequest, name: str) -> Status[None]:
    """The node and its history stay. It cannot enrol again until an admin approves it."""
    require(request, Role.ADMIN)
    enrolment.revoke_key(get_object_or_404(Node, name=name), timezone.now())
    return Status(204, None)


@router.post("/node-keys/{name}/approve", response={204: None})
def approve_node_key(request: HttpRequest, name: str, approval: Approval) -> Status[None]:
    require(request, Role.ADMIN)
    node = get_object_or_404(Node, name=name)
    if not enrolment.approve_takeover(node, approval.takeover):
        raise NodeExists("that is not the machine that last asked for this name")
    note(request, f"for the machine at {node.rival_address}")
    return Status(204, None)


@router.post("/node-commands", response={201: Commands})
def add_node_commands(request: HttpRequest, invitation: Invitation | None = None) -> Status[Commands]:
    """Makes an agent token that lasts a week, and the commands that enrol machines with it."""
    require(request, Role.ADMIN)
    return Status(201, invite(request, invitation or Invitation()))


def invite(request: HttpRequest, invitation: Invitation) -> Commands:
    name = f"add-node-{timezone.now():%Y%m%d-%H%M%S}"
    spec = TokenSpec(name=name, role=Role.AGENT, expires_in=_TOKEN_LIFETIME, **dict(invitation))
    made, server = new_token(request, spec), installer.server_url(request)
    return Commands(
        token_name=name,
        expires_at=made.expires_at,
        bare_machine=installer.command_for_one(server, made.token),
        many_machines=installer.command_for_many(server, made.token),
        installed=installer.command_when_installed(server, made.token),
    )
