"""The kinds of receiver. To add one, write its file, and list it in `KINDS` here and as a field of `ReceiverSpec`."""

from gpulse.alerts.receivers.alertmanager import Alertmanager
from gpulse.alerts.receivers.apprise import Apprise
from gpulse.alerts.receivers.base import ReceiverConfig
from gpulse.alerts.receivers.email import Email
from gpulse.alerts.receivers.heartbeat import HeartbeatReceiver
from gpulse.alerts.receivers.pagerduty import PagerDuty
from gpulse.alerts.receivers.slack import Slack
from gpulse.alerts.receivers.webhook import Webhook

KINDS: dict[str, type[ReceiverConfig]] = {
    target.kind: target for target in (Webhook, Slack, PagerDuty, Alertmanager, Email, Apprise, HeartbeatReceiver)
}
