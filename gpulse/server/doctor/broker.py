"""Checks that Redis will not lose reports, and that the agents' Redis user can only send reports."""

import contextlib
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

import redis

from gpulse.agent.doctor.redis_client import REDIS_ERRORS, connect_to_redis, explain_redis_error
from gpulse.agent.doctor.results import CheckResult, ok, problem, warning
from gpulse.protocol.envelope import REPORT_QUEUE

_MAX_BACKLOG = 1000
_NEARLY_FULL = 0.9
_ACL_FIX = f"Run `ACL SETUSER NAME reset on >PASSWORD %W~{REPORT_QUEUE} +lpush +ping`, and keep that in Redis's config."
_FORBIDDEN_COMMANDS = [
    f"LRANGE {REPORT_QUEUE} 0 0",
    f"RPOP {REPORT_QUEUE}",
    f"LTRIM {REPORT_QUEUE} 1 0",
    f"DEL {REPORT_QUEUE}",
    "LPUSH gpulse.work x",
    "PUBLISH any x",
    "FLUSHALL",
    "CONFIG SET maxmemory 0",
    "ACL SETUSER any",
]


def check_redis(url: str | None, agent_url: str | None) -> Iterator[CheckResult]:
    if url is None:
        yield ok("Redis", "none is set, so the server does the periodic work itself")
        return
    try:
        with connect_to_redis(url) as client:
            waiting = client.llen(REPORT_QUEUE)
            if waiting < _MAX_BACKLOG:
                yield ok("Redis", f"it responds, and {waiting} report(s) are queued")
            else:
                yield warning("Redis", f"{waiting} reports are queued", "Start a `gpulse worker`, or another one.")
            yield from _check_redis_settings(client)
            yield _check_agent_user(client, agent_url)
    except REDIS_ERRORS as error:
        yield problem("Redis", *explain_redis_error(url, error))


def _check_redis_settings(client: redis.Redis) -> Iterator[CheckResult]:
    try:
        info = client.info()
    except redis.ResponseError:
        fix = "Check that it has `maxmemory-policy noeviction` and `appendonly yes`."
        yield warning("Redis eviction", "cannot tell, since this user may not run INFO", fix)
        return
    policy, max_memory = info.get("maxmemory_policy"), info.get("maxmemory")
    if policy != "noeviction":
        # Reports have no expiry, so only an allkeys policy can drop them.
        severity = problem if str(policy).startswith("allkeys") else warning
        yield severity("Redis eviction", f"its policy is {policy}", "Set `maxmemory-policy noeviction`.")
    elif not max_memory:
        yield warning(
            "Redis eviction", "it has no maxmemory, so a backlog can take all the RAM", "Set `maxmemory 512mb`."
        )
    elif info["used_memory"] > _NEARLY_FULL * max_memory:
        yield problem("Redis eviction", "it is nearly full", "Start a worker to empty it, or raise maxmemory.")
    else:
        yield ok("Redis eviction", "it evicts nothing, and has a maxmemory")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield problem("Redis persistence", "its last write to disk failed", "Check its disk, and read its log.")
    elif info.get("aof_enabled"):
        yield ok("Redis persistence", "queued reports survive a restart")
    else:
        yield warning("Redis persistence", "a restart can lose queued reports", "Set `appendonly yes`.")


def _check_agent_user(client: redis.Redis, url: str | None) -> CheckResult:
    if url is None:
        return ok("agent user", "GPULSE_AGENT_BROKER_URL is not set, so agents push by HTTP(S)")
    user, allowed, may_send = unquote(urlsplit(url).username or "default"), [], None
    # Skipped on Redis 6, on a managed Redis that refuses the command, or if the user does not exist.
    with contextlib.suppress(redis.ResponseError):
        allowed = [command for command in _FORBIDDEN_COMMANDS if _is_allowed(client, user, command)]
        may_send = _is_allowed(client, user, f"LPUSH {REPORT_QUEUE} x")
    if allowed:
        return problem("agent user", f"it is not write-only: every node may run {allowed[0]}", _ACL_FIX)
    if may_send is False:
        return problem("agent user", "it may not send reports", _ACL_FIX)
    try:
        with connect_to_redis(url) as agent:
            agent.ping()
            with contextlib.suppress(redis.exceptions.NoPermissionError):
                agent.llen(REPORT_QUEUE)
                return problem("agent user", "it is not write-only: every node may read the queue", _ACL_FIX)
    except redis.AuthenticationError as error:
        return problem("agent user", *explain_redis_error(url, error))
    except REDIS_ERRORS as error:
        detail, fix = explain_redis_error(url, error)
        return warning("agent user", detail, f"If only nodes can reach that URL, run this on a node. Otherwise: {fix}")
    if may_send is None:
        return warning(
            "agent user", "it cannot read the queue, but its other permissions could not be checked", _ACL_FIX
        )
    return ok("agent user", "it can send reports, and cannot read or remove them or start tasks")


def _is_allowed(client: redis.Redis, user: str, command: str) -> bool:
    """Return whether the user may run the command. ACL DRYRUN does not run it."""
    return client.execute_command("ACL", "DRYRUN", user, *command.split()) in ("OK", True)
