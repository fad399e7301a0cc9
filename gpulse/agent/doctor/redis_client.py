"""Connects to Redis for the node's and the server's checks. On a node, this module needs the `celery` extra."""

from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gpulse.agent.doctor.results import TIMEOUT_SECONDS

REDIS_ERRORS = (redis.RedisError, OSError, ValueError, TypeError)


def connect_to_redis(url: str) -> redis.Redis:
    timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
    return redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), decode_responses=True, **timeouts)


def explain_redis_error(url: str, error: Exception) -> tuple[str, str]:
    """Return a description of a Redis error with the password removed, and a suggested fix."""
    parts, reason = urlsplit(url), " ".join(str(error).split())[:200]
    for password in filter(None, [parts.password, unquote(parts.password or "")]):
        reason = reason.replace(password, "[removed]")
    if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
        fix = "Check the URL's user and password against Redis's ACL. A database other than 0 needs +select."
    elif "CERTIFICATE" in reason or "SSL" in reason:
        fix = "Use the name on its certificate, and set SSL_CERT_FILE to your CA's."
    else:
        fix = "Check that Redis runs and listens there, the firewall, and redis:// against rediss://."
    return f"{parts.netloc.rpartition('@')[2]}: {reason}", fix
