"""`gpulse reset-password` and `forget-secrets`. They work whether or not the server is running."""

from gpulse.server.startup import open_database


def reset_password() -> None:
    open_database(needs_secrets=False)
    from gpulse.core.audit import log
    from gpulse.core.auth import users

    with log.command("reset-password", users.FIRST_ADMIN):
        print(f"Username: {users.FIRST_ADMIN}\nPassword: {users.reset_admin_password()}")


def forget_secrets() -> None:
    open_database(needs_secrets=False)
    from django.db import transaction

    from endpoints.models import DiscoveryRule, Endpoint
    from fleet.models import Node
    from gpulse.alerts.receivers.service import forget_receivers
    from gpulse.core.audit.log import record_command
    from gpulse.core.secrets import adopt_secret_key

    with transaction.atomic():
        Node.objects.update(encrypted_key="")
        Endpoint.objects.update(encrypted_credentials="")
        DiscoveryRule.objects.update(encrypted_credentials="")
        forget_receivers()
        adopt_secret_key()
        record_command("forget-secrets", "dropped every node's key, every endpoint's secrets and every receiver")
    print("Done. Apply fleet.yaml again for the API keys and receivers. Agents enrol again; a 0.1.0 one needs a token.")
