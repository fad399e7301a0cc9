"""Declares the commands. Each imports what it needs when it runs, so that an agent never loads Django."""

import atexit
import gc
import io
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpulse import environment
from gpulse.agent.errors import AgentError
from gpulse.cli import audit_log, fleet_commands, node_keys, tokens, users
from gpulse.cli.backfill import backfill
from gpulse.cli.backup import backup, restore
from gpulse.cli.child_processes import follow_parent
from gpulse.cli.doctor import doctor
from gpulse.cli.health import health
from gpulse.cli.pause import agents
from gpulse.cli.process_list import hide_secret_arguments
from gpulse.common.errors import InputError
from gpulse.common.version import gpulse_version
from gpulse.diagnosis.changes import ConfigFormat

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(tokens.app, name="token")
app.add_typer(users.app, name="user")
app.add_typer(node_keys.app, name="node")
app.command()(audit_log.audit)
app.add_typer(fleet_commands.commands)
app.add_typer(agents, name="agent")
app.command()(backfill)
app.command()(health)

Host = Annotated[str, Option(help="The address to listen on. Use 0.0.0.0 to accept other machines' agents.")]
Port = Annotated[int, Option(min=1, max=65535)]
LogFiles = Annotated[
    list[str] | None, Option("--log-file", metavar="GLOB", help="Engine logs to read when an engine exits. Repeatable.")
]
Docker = Annotated[
    bool, Option("--docker", help="Read engines' exits and logs from Docker, at DOCKER_HOST or its usual socket.")
]
JournalUnits = Annotated[
    list[str] | None, Option("--journal-unit", metavar="UNIT", help="A systemd unit that runs an engine. Repeatable.")
]
NcclRas = Annotated[
    bool, Option("--nccl-ras", envvar="GPULSE_NCCL_RAS", help="Ask NCCL, on loopback, which rank of an engine hangs.")
]
InDemo = Annotated[bool, Option("--demo", help="Use the demo's data, not the real data.")]
AsJson = Annotated[bool, Option("--json")]
FixFormat = Annotated[
    ConfigFormat | None, Option("--as", help="The format of suggested changes. Default: the input's.")
]
Model = Annotated[
    str | None, Option(metavar="CONFIG|DIR|HUB_ID", help="A config.json, its directory, or a Hugging Face id.")
]
Gpus = Annotated[
    list[str] | None,
    Option("--gpu", metavar="NAME", help='Such as H100, "2x RTX 4090" or "A100 MIG 3g.40gb". Repeat it in rank order.'),
]
CudaTotal = Annotated[str | None, Option(metavar="SIZE", help="A GPU's memory as the engine logs it: 23.6GiB.")]
EngineVersion = Annotated[str | None, Option(metavar="V", help="Default: the log's or the image's, else the newest.")]
LaunchFile = Annotated[
    Path | None,
    Option("--launch", metavar="FILE", help="A script, manifest, Ray Serve or vLLM config, or RunPod variables."),
]
EngineFlags = Annotated[list[str] | None, Argument(metavar="[-- ENGINE FLAGS]", help="These override --launch.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gpulse {gpulse_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Says what is wrong with your GPUs and LLM endpoints, why, and what to change."""


@app.command()
def up(
    host: Host = "127.0.0.1",
    port: Port = 8470,
    config: Annotated[Path | None, Option(metavar="FILE", help="A fleet.yaml to apply first.")] = None,
    watch: Annotated[list[str] | None, Option(metavar="URL", help="A server to watch. Repeatable.")] = None,
    log_files: LogFiles = None,
    docker: Docker = False,
    units: JournalUnits = None,
    nccl_ras: NcclRas = False,
    demo: Annotated[bool, Option("--demo", help="Run a simulated fleet, in its own data directory.")] = False,
    no_agent: Annotated[bool, Option("--no-agent", help="Do not watch this machine's GPUs.")] = False,
) -> None:
    """Run the whole server, and an agent for this machine."""
    from gpulse.agent.optional_features import OptionalFeatures
    from gpulse.cli import up as command

    agent_flags = [
        *(f"--log-file={glob}" for glob in log_files or []),
        *OptionalFeatures(docker, units or []).supervisor_flags,
        *["--nccl-ras"] * (nccl_ras and not demo),
    ]
    if not demo:
        command.run(host, port, config, watch or [], None if no_agent else agent_flags)
    elif config or watch or agent_flags:
        raise InputError("--demo watches nothing real, so it takes no --config, --watch, --log-file or the like")
    else:
        command.run_demo(host, port)


@app.command()
def web(host: Host = "127.0.0.1", port: Port = 8470) -> None:
    """Serve the dashboard, the API and websockets. Needs GPULSE_SECRET_KEY."""
    from gpulse.cli import roles

    roles.web(host, port)


@app.command()
def worker(
    queue: Annotated[list[str] | None, typer.Option(help="Serve only this queue: work, or bench.")] = None,
) -> None:
    """Run ingest, probes, rules, notifications and benchmarks. Needs GPULSE_SECRET_KEY and GPULSE_REDIS_URL."""
    from gpulse.cli import roles

    roles.worker(queue or [])


@app.command()
def beat() -> None:
    """Schedule the workers' periodic tasks. Needs GPULSE_SECRET_KEY and GPULSE_REDIS_URL."""
    from gpulse.cli import roles

    roles.beat()


@agents.callback(invoke_without_command=True)
def agent(
    context: typer.Context,
    server: Annotated[str | None, Option(metavar="URL", help="The gpulse server.")] = None,
    token: Annotated[str | None, Option(envvar="GPULSE_TOKEN", help="An agent token, needed to enrol.")] = None,
    broker: Annotated[
        str | None,
        Option(metavar="URL", envvar="GPULSE_AGENT_BROKER_URL", help="Send reports to this Redis, with Celery."),
    ] = None,
    name: Annotated[str | None, Option(metavar="NODE", help="Default: the host name.")] = None,
    interval: Annotated[str, Option(metavar="SECONDS", help="The time between reports.")] = "10",
    state_dir: Annotated[Path | None, Option(metavar="DIR", help="Holds the node's key and unsent reports.")] = None,
    log_files: LogFiles = None,
    docker: Docker = False,
    units: JournalUnits = None,
    nccl_ras: NcclRas = False,
    probe_engines: Annotated[
        bool, Option("--probe-engines", help="Probe this node's engines, for a server that cannot reach them.")
    ] = False,
    probe_urls: Annotated[
        list[str] | None, Option("--probe-url", metavar="URL", help="Another server on this node to probe. Repeatable.")
    ] = None,
    probe_passive: Annotated[
        bool, Option("--probe-passive", help="Send health checks, but no generation probes.")
    ] = False,
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="NAME=VALUE", help="Matched by receivers, silences and rules. Repeatable."),
    ] = None,
    ephemeral: Annotated[bool, Option("--ephemeral", help="The node can vanish, like a spot instance.")] = False,
    once: Annotated[bool, Option("--once", help="Print one report as JSON; needs no server.")] = False,
) -> None:
    """Report this machine's GPUs and engines."""
    if context.invoked_subcommand:
        return
    from gpulse.agent.optional_features import OptionalFeatures, parse_labels
    from gpulse.agent.run import AgentOptions, report_once, run_agent
    from gpulse.common.durations import parse_duration

    features = OptionalFeatures(
        docker,
        units or [],
        probe_engines,
        probe_urls or [],
        probe_passive,
        parse_labels(labels or []),
        ephemeral,
        nccl_ras,
    )
    if once:
        print(report_once(name, log_files or [], features).model_dump_json(indent=2))
        return
    if server is None:
        raise InputError("give --server URL, or --once to print one report")
    try:
        seconds = parse_duration(interval).total_seconds()
    except ValueError as error:
        raise InputError(f"--interval {error}") from None
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s agent: %(message)s")
    run_agent(
        AgentOptions(
            server=server,
            token=token,
            broker=broker,
            name=name,
            interval_seconds=seconds,
            state_dir=state_dir,
            log_globs=log_files or [],
            features=features,
        )
    )


@app.command()
def check(
    file: Path,
    as_json: AsJson = False,
    timeout: Annotated[
        str | None, Option(metavar="DURATION", help="The longest to wait. Default: the largest stuck_after plus 30s.")
    ] = None,
) -> None:
    """Check each endpoint of a fleet.yaml once. Exits 1 if any is unhealthy. Needs no server."""
    from gpulse.cli import check as command

    raise typer.Exit(command.run(file, timeout, as_json=as_json))


@app.command()
def diagnose(
    file: Annotated[str, Argument(metavar="FILE|-", help="Any log, plain or gzipped. - is standard input.")],
    as_json: AsJson = False,
    config_format: FixFormat = None,
) -> None:
    """Find the root cause in a log, and the change to make. Exits 1 if it finds one. Needs no server."""
    from gpulse.cli import diagnose as command

    raise typer.Exit(command.run(file, config_format, as_json=as_json))


@app.command()
def memory(
    log: Annotated[str, Argument(metavar="LOG|-", help="An engine's start-up log. - is standard input.")],
    flags: EngineFlags = None,
    gpus: Gpus = None,
    cuda_total: CudaTotal = None,
    model: Model = None,
    engine_version: EngineVersion = None,
    launch: LaunchFile = None,
    config_format: FixFormat = None,
    as_json: AsJson = False,
) -> None:
    """Show a launch's GPU memory breakdown, and the settings that would free memory. Needs no server."""
    from gpulse.cli import memory as command

    options = command.MemoryOptions(
        model, gpus or [], cuda_total, engine_version, launch, flags or [], config_format, as_json
    )
    raise typer.Exit(command.memory(log, options))


@app.command()
def fit(
    flags: EngineFlags = None,
    model: Model = None,
    gpus: Gpus = None,
    cuda_total: CudaTotal = None,
    engine_version: EngineVersion = None,
    launch: LaunchFile = None,
    config_format: FixFormat = None,
    as_json: AsJson = False,
) -> None:
    """Predict whether a launch will start, and with how many KV tokens. Exits 1 if it will not. Needs no server."""
    from gpulse.cli import memory as command

    options = command.MemoryOptions(
        model, gpus or [], cuda_total, engine_version, launch, flags or [], config_format, as_json
    )
    raise typer.Exit(command.fit(options))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def bench(context: typer.Context) -> None:
    """Load-test an endpoint with the flags of `vllm bench serve`, sweep it, or compare results. Needs no server."""
    if not (find_spec("aiohttp") and find_spec("numpy")):
        raise InputError("this agent was installed without the extra `bench`; install packaging/agent[bench]")
    from gpulse.bench.cli import command

    raise typer.Exit(command.run(context.args))


@app.command()
def silence(
    duration: Annotated[str | None, Option("--for", metavar="DURATION", help="Such as 30m or 4h.")] = None,
    endpoint: Annotated[str | None, Option(metavar="NAME", help="In names and labels, * matches any text.")] = None,
    node: Annotated[str | None, Option(metavar="NAME")] = None,
    rule: Annotated[str | None, Option(metavar="NAME")] = None,
    labels: Annotated[list[str] | None, Option("--label", metavar="NAME=VALUE", help="Repeatable.")] = None,
    everything: Annotated[bool, Option("--all", help="Silence the whole fleet.")] = False,
    comment: Annotated[str | None, Option(metavar="TEXT")] = None,
    end: Annotated[int | None, Option(metavar="ID", help="End this silence instead.")] = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="Use this server's API, with GPULSE_TOKEN. Default: the local database.")
    ] = None,
    demo: InDemo = False,
) -> None:
    """Silence notifications for a time, and print the silence's id."""
    from gpulse.cli import silence as command

    if demo:
        environment.enter_demo()
    names = {"endpoint": endpoint, "node": node, "rule": rule}
    command.run(duration, names, labels or [], comment, everything=everything, end=end, server=server)


@app.command()
def reset_password() -> None:
    """Print a new password for the account `admin`, and make it an enabled admin again."""
    from gpulse.cli import manage

    manage.reset_password()


@app.command()
def forget_secrets(yes: Annotated[bool, Option("--yes", help="Confirm the deletion.")] = False) -> None:
    """Delete the node keys, API keys and receivers that a lost secret key encrypted."""
    from gpulse.cli import manage

    if not yes:
        raise InputError("this drops every node key, API key and receiver; add --yes if the secret key is really lost")
    manage.forget_secrets()


app.command()(doctor)
app.command()(backup)
app.command()(restore)


def main() -> None:
    hide_secret_arguments()
    follow_parent()
    atexit.register(gc.freeze)  # or Python searches all that a command has loaded for garbage, just before it exits
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or a log line may not be encodable in this locale
    try:
        sys.exit(app(args=sys.argv[1:] or ["--help"], prog_name="gpulse", standalone_mode=False))
    except (InputError, AgentError) as error:
        problem = str(error)
    except typer.TyperException as error:
        problem = error.format_message()
    except ModuleNotFoundError as error:
        if find_spec("gpulse.server"):  # a server install has every module, so a missing one is a bug
            raise
        problem = f"only the agent is installed here, without {error.name}; run this where the server is installed"
    except typer.Abort:
        sys.exit(130)
    print(f"gpulse: {' '.join(problem.split())}", file=sys.stderr)
    sys.exit(2)
