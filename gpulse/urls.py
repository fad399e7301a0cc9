from django.urls import include, path

from agent.wire import ENROL_PATH, REPORT_PATH
from dashboard import api_docs, own_health, own_metrics
from fleet import agent_routes
from fleet.installer import INSTALLER_PATH
from gpulse.api import api
from gpulse.api_parameters import without_parameters
from gpulse.limits import bad_request

handler400 = bad_request
handler500 = own_health.server_error
urlpatterns = [
    path(ENROL_PATH.lstrip("/"), without_parameters(agent_routes.enrol), name="enrol"),
    path(INSTALLER_PATH.lstrip("/"), without_parameters(agent_routes.send_installer)),
    path(REPORT_PATH.lstrip("/"), without_parameters(agent_routes.receive_report)),
    path("api/v1/docs", api_docs.page, name="api-docs"),
    path("api/v1/", api.urls),
    path("healthz", own_health.healthz),  # takes any parameter, since uptime checkers add one to pass caches
    path("metrics", without_parameters(own_metrics.metrics)),
    path("", include("dashboard.urls")),
]
