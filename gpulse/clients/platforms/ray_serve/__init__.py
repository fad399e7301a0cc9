"""Reads one Ray Serve application from its cluster's dashboard."""

from gpulse.clients.access import Access
from gpulse.clients.http import Client
from gpulse.clients.platforms.base import MOST_LOG_LINES, Reading, Snapshot, Termination
from gpulse.clients.platforms.ray_serve import dashboard
from gpulse.clients.platforms.ray_serve.answer import Application, Cluster
from gpulse.clients.platforms.ray_serve.application import describe
from gpulse.clients.platforms.ray_serve.failures import Seen
from gpulse.clients.platforms.ray_serve.instances import Moment
from gpulse.clients.platforms.ray_serve.masking import Mask, lines_of
from gpulse.clients.platforms.settings import RayServeSettings

_MOST_LOGS_A_READING = 2
_LINES_OF_A_MESSAGE_BESIDE_ITS_LOG = 5
_NO_LOG = "Ray's dashboard would not give the log of a replica that failed, so its cause may not be named."


class RayServe:
    name = "ray_serve"
    title = dashboard.TITLE
    holds_requests = True

    async def read(self, reading: Reading[RayServeSettings]) -> Snapshot:
        url, earlier = reading.settings.dashboard_url, reading.earlier
        async with Client(Access(api_key=reading.secret, ca=reading.settings.ca or "")) as client:
            cluster = await dashboard.read_cluster(client, url)
            application = dashboard.application_in(cluster, reading.settings.application)
            mask = Mask(cluster.applications.get(application.name, {}), reading.secret)
            application.message = mask(application.message)
            for deployment in application.deployments.values():
                deployment.message = mask(deployment.message)
            memo = {name: Seen.model_validate(seen) for name, seen in earlier.memo.items()} if earlier else {}
            snapshot, ends = describe(cluster, application, _moment(cluster, application, reading), memo)

            known = {one.id for one in earlier.terminations} if earlier else set()
            new = [end for end in ends if end.termination.id not in known]
            snapshot.terminations = [end.termination for end in new]
            with_logs = [(index, end.actor_id) for index, end in enumerate(new) if end.actor_id]
            for index, actor_id in with_logs[:_MOST_LOGS_A_READING]:
                if (log := await dashboard.read_log(client, url, actor_id)) is None:
                    snapshot.notes.append(_NO_LOG)
                    break
                snapshot.terminations[index] = _with_log(snapshot.terminations[index], mask(log))
        return snapshot


def _moment(cluster: Cluster, application: Application, reading: Reading[RayServeSettings]) -> Moment:
    health, earlier = cluster.controller_health_metrics, reading.earlier
    return Moment(
        now=reading.now,
        ray_now=(health.timestamp if health else None) or reading.now.timestamp(),
        deployed_at=application.last_deployed_time_s,
        before={one.key: one for one in earlier.instances} if earlier else None,
    )


def _with_log(termination: Termination, log: str) -> Termination:
    lines = [*lines_of(log), *termination.log_lines[-_LINES_OF_A_MESSAGE_BESIDE_ITS_LOG:]]
    return Termination.model_validate(termination.model_dump() | {"log_lines": lines[-MOST_LOG_LINES:]})
