"""The least role that may use each route, by method. A new route is added here by hand, on purpose.

`anyone` needs no credential. `agent` is an agent's or an admin's token. `node` is a report's signature.
A page's methods are GET and POST; one that is left out must be answered with 405, or else change nothing.
"""

TABLE = """
/healthz                                    GET anyone
/fleet.schema.json                          GET anyone
/login                                      GET anyone      POST anyone
/login/oidc                                 GET anyone
/login/oidc/callback                        GET anyone
/api/v1/enrol                               POST agent
/api/v1/agent-installer                     GET agent
/api/v1/reports                             POST node
/ws/live                                    SOCKET viewer
/metrics                                    GET viewer
/api/v1/docs                                GET viewer
/api/v1/openapi.json                        GET viewer

/                                           GET viewer
/endpoints                                  GET viewer
/endpoints/<name>                           GET viewer
/nodes                                      GET viewer
/nodes/<name>                               GET viewer
/history                                    GET viewer
/search                                     GET viewer
/incidents                                  GET viewer
/incidents/<id>                             GET viewer
/acknowledge/<id>                           POST operator
/take-back/<id>                             POST operator
/add-note/<id>                              POST operator
/silence/<id>                               POST operator
/silences                                   GET viewer
/add-silence                                POST operator
/end-silence/<id>                           POST operator
/end-silence/<id>/<incident>                POST operator
/add-window                                 POST admin
/remove-window/<name>                       POST admin
/rules                                      GET viewer
/manual/<name>                              GET viewer
/tune-rule/<name>                           GET admin       POST admin
/alert-settings                             POST admin
/receivers                                  GET admin       POST admin
/receivers/<name>                           GET admin       POST admin
/test-receiver/<name>                       POST admin
/remove-receiver/<name>                     POST admin
/demand                                     GET viewer
/backfill/<name>                            GET admin       POST admin
/import-history                             GET admin       POST admin
/demand/<name>                              GET viewer
/right-sizing                               GET viewer
/right-sizing/<name>                        GET viewer
/what-if                                    GET viewer
/diagnose                                   GET viewer      POST viewer
/fit                                        GET viewer      POST viewer
/memory                                     GET viewer      POST viewer
/ledger                                     GET viewer
/restart-check                              GET viewer
/compatibility                              GET viewer      POST viewer
/supply                                     GET viewer
/placement                                  GET viewer      POST viewer
/cost                                       GET viewer
/cost/prices                                GET admin       POST admin
/add-endpoint                               GET operator    POST operator
/changes/<id>                               GET viewer
/mark-deploy/<name>                         GET operator    POST operator
/edit-endpoint/<name>                       GET operator    POST operator
/restore-endpoint/<name>                    POST operator
/discovery                                  GET viewer
/discovery/<name>                           GET viewer
/add-discovery-rule                         GET admin       POST admin
/edit-discovery-rule/<name>                 GET admin       POST admin
/remove-discovery-rule/<name>               POST admin
/remove-endpoint/<name>                     POST operator
/accept-loss/<name>                         POST operator
/watch-engine/<id>                          POST operator
/add-node                                   GET admin       POST admin
/add-exporter                               POST admin
/remove-node/<name>                         POST admin
/approve-takeover/<name>                    POST admin
/forget-missing-gpus/<name>                 POST operator
/benchmarks                                 GET viewer
/benchmarks/new                             GET admin       POST admin
/benchmarks/upload                          GET operator    POST operator
/benchmarks/compare                         GET viewer
/benchmarks/<id>                            GET viewer
/benchmarks/<id>/cancel                     POST admin
/benchmarks/<id>/delete                     POST operator
/logout                                     POST viewer
/account                                    GET viewer      POST viewer
/users                                      GET admin       POST admin
/users/<name>/change                        POST admin
/users/<name>/reset-password                POST admin
/users/<name>/remove                        POST admin
/tokens                                     GET admin       POST admin
/tokens/<id>/take-over                      POST admin
/tokens/<id>/revoke                         POST admin
/node-keys                                  GET admin
/node-keys/<name>/revoke                    POST admin
/audit                                      GET admin

/api/v1/status                              GET viewer
/api/v1/overview                            GET viewer
/api/v1/search                              GET viewer
/slos                                       GET viewer
/api/v1/slos                                GET viewer
/api/v1/slos.csv                            GET viewer
/api/v1/explain                             GET viewer
/api/v1/uptime                              GET viewer
/api/v1/fleet.yaml                          GET admin       POST admin
/api/v1/nodes                               GET viewer      POST admin
/api/v1/nodes.csv                           GET viewer
/api/v1/nodes/<name>                        GET viewer      PUT admin       DELETE admin
/api/v1/nodes/<name>/missing-gpus           DELETE operator
/api/v1/test-exporter                       POST admin
/api/v1/gpus                                GET viewer
/api/v1/gpus.csv                            GET viewer
/api/v1/events                              GET viewer
/api/v1/events.csv                          GET viewer
/api/v1/fleet/history                       GET viewer
/api/v1/history.csv                         GET viewer
/api/v1/history/nodes/<name>                GET viewer
/api/v1/history/endpoints/<name>            GET viewer
/api/v1/endpoints                           GET viewer      POST operator
/api/v1/endpoints.csv                       GET viewer
/api/v1/endpoints/<name>                    GET viewer      PUT operator    DELETE operator
/api/v1/probes                              GET viewer
/api/v1/connection-tests                    POST operator
/api/v1/changes                             GET viewer      POST operator
/api/v1/changes/<id>                        GET viewer
/api/v1/changes.csv                         GET viewer
/api/v1/discovery-rules                     GET viewer      POST admin
/api/v1/discovery-rules/<name>              GET viewer      PUT admin       DELETE admin
/api/v1/retired-endpoints                   GET viewer
/api/v1/retired-endpoints/<name>/restore    POST operator
/api/v1/accept-loss/<name>                  POST operator
/api/v1/discoveries                         GET viewer
/api/v1/discoveries/<id>/watch              POST operator
/api/v1/backfills/<name>                    GET viewer      POST admin
/api/v1/imported-traffic/<name>             POST admin
/api/v1/imported-readings/<name>            POST admin
/api/v1/imported-history/<name>             POST admin      DELETE admin
/api/v1/demand                              GET viewer
/api/v1/demand.csv                          GET viewer
/api/v1/demand/<name>                       GET viewer
/api/v1/forecast.csv                        GET viewer
/api/v1/right-sizing                        GET viewer
/api/v1/right-sizing.csv                    GET viewer
/api/v1/right-sizing/<name>                 GET viewer
/api/v1/what-if                             GET viewer
/api/v1/what-if.csv                         GET viewer
/api/v1/node-losses                         GET viewer
/api/v1/node-losses.csv                     GET viewer
/api/v1/incidents                           GET viewer
/api/v1/incidents.csv                       GET viewer
/api/v1/incidents/<id>                      GET viewer
/api/v1/incidents/<id>/timeline             GET viewer
/api/v1/incidents/<id>/history              GET viewer
/api/v1/incidents/<id>/postmortem           GET viewer
/api/v1/incidents/<id>/acknowledgement      POST operator   DELETE operator
/api/v1/incidents/<id>/notes                POST operator
/api/v1/incident-marks                      GET viewer
/api/v1/receivers                           GET viewer      POST admin
/api/v1/receivers/<name>                    DELETE admin
/api/v1/test-receiver/<name>                POST admin
/api/v1/deliveries                          GET viewer
/api/v1/silences                            GET viewer      POST operator
/api/v1/silences/<id>                       DELETE operator
/api/v1/maintenance-windows                 GET viewer      POST admin
/api/v1/maintenance-windows/<name>          DELETE admin
/api/v1/rules                               GET viewer
/api/v1/rules/<name>                        GET viewer      PUT admin
/api/v1/alert-settings                      GET viewer      PUT admin
/api/v1/supply                              GET viewer
/api/v1/supply.csv                          GET viewer
/api/v1/supply/gpus                         GET viewer
/api/v1/supply/gpus.csv                     GET viewer
/api/v1/placement                           GET viewer      POST viewer
/api/v1/placement.csv                       GET viewer      POST viewer
/api/v1/cost                                GET viewer
/api/v1/cost.csv                            GET viewer
/api/v1/prices                              GET viewer      PUT admin
/api/v1/benchmarks                          GET viewer      POST admin
/api/v1/benchmarks.csv                      GET viewer
/api/v1/benchmarks/upload                   POST operator
/api/v1/benchmarks/compare                  GET viewer
/api/v1/benchmarks/<id>                     GET viewer      DELETE operator
/api/v1/benchmarks/<id>/cancel              POST admin
/api/v1/benchmarks/<id>/history             GET viewer
/api/v1/benchmarks/<id>/result              GET viewer
/api/v1/diagnose                            POST viewer
/api/v1/compatibility                       GET viewer
/api/v1/fit                                 POST viewer
/api/v1/memory                              POST viewer
/api/v1/ledgers                             GET viewer
/api/v1/restart-check                       GET viewer
/api/v1/orphans                             GET viewer
/api/v1/me                                  GET viewer
/api/v1/me/password                         POST viewer
/api/v1/users                               GET admin       POST admin
/api/v1/users/<name>                        PATCH admin     DELETE admin
/api/v1/users/<name>/reset-password         POST admin
/api/v1/tokens                              GET admin       POST admin
/api/v1/tokens/<id>                         DELETE admin
/api/v1/tokens/<id>/take-over               POST admin
/api/v1/node-keys                           GET admin
/api/v1/node-keys/<name>                    DELETE admin
/api/v1/node-keys/<name>/approve            POST admin
/api/v1/node-commands                       POST admin
/api/v1/audit                               GET admin
/api/v1/audit.csv                           GET admin
"""
LEAST_ROLES = {
    path: dict(zip(rest[::2], rest[1::2], strict=True))
    for path, *rest in map(str.split, filter(None, TABLE.splitlines()))
}
