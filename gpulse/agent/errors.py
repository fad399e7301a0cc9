"""The agent's exceptions, grouped by what the agent does next."""


class AgentError(Exception):
    """The agent cannot run. The message is one line that names the cause."""


class TransportError(Exception):
    """The server or broker did not accept the message. The agent retries later."""


class Unauthorized(TransportError):
    """The server does not accept the token, or does not know the node or its key."""


class NodeNameConflict(TransportError):
    """Another machine holds this name, until an admin approves the change."""


class MessageRejected(TransportError):
    """The server will never accept this message."""
