#!/bin/sh
# Installs gpulse's agent for this user, and runs it with this script's arguments: as a systemd unit where it can,
# else in the background. Running it again upgrades and restarts the agent.
# One argument is the installer's own: --ask-takeover installs even if another node has this one's name.
# Nothing runs until the last line has been read, so a download that is cut short does nothing.
set -eu
umask 077
machine=$(uname -n)
# One directory per machine, since a cluster's nodes often share their home directories.
home=${XDG_DATA_HOME:-$HOME/.local/share}/gpulse-agent/$machine
marker="# Written by gpulse's agent installer, which replaces this file each time it runs."
already_running=75 # the exit status of the start script when an agent is already running
# The server fills in these two, and the wheel at the end.
wheel_name='@WHEEL_NAME@'
extras='@EXTRAS@'

say() {
    echo "$machine: $1"
}

fail() {
    say "$1" >&2
    exit 2
}

# Prints the value of the flag $1 among the other arguments. Of several, the last counts, as it does for the agent.
flag_value() {
    flag=$1 value= previous=
    shift
    for word; do
        if [ "$previous" = "$flag" ]; then value=$word; fi
        case $word in "$flag"=*) value=${word#*=} ;; esac
        previous=$word
    done
    printf %s "$value"
}

# Stops if the server says that the node's name is taken. Any other trouble is left for the agent to report.
check_name() {
    for word; do if [ "$word" = --ask-takeover ]; then return; fi; done
    server=$(flag_value --server "$@") token=$(flag_value --token "$@")
    node=$(flag_value --name "$@") state=$(flag_value --state-dir "$@")
    # These two defaults are the agent's: see `default_name` and `default_state_dir`.
    node=${node:-$(printf %s "$machine" | tr -cs 'A-Za-z0-9._-' - | sed 's/^[._-]*//')}
    case ${XDG_STATE_HOME:-} in /*) states=$XDG_STATE_HOME ;; *) states=$HOME/.local/state ;; esac
    state=${state:-$states/gpulse-agent/$node} token=${token:-${GPULSE_TOKEN:-}}
    case $node$token in *[!A-Za-z0-9._-]*) return ;; esac
    # An earlier install's claim shows that the name is this machine's own.
    claim=$(sed -n 's/.*"claim": *"\([A-Za-z0-9_-]*\)".*/\1/p' "$state/credentials.json" 2>/dev/null) || true
    # The secrets go to curl on standard input, since every user can read a command line.
    response=$(printf 'header = "Authorization: Bearer %s"\ndata = {"name":"%s","claim":"%s","dry_run":true}\n' \
        "$token" "$node" "${claim:-a-machine-with-no-claim-yet}" |
        curl -s --max-time 20 -K - -H 'Content-Type: application/json' -w ' %{http_code}' \
            --url "${server%/}/api/v1/enrol" 2>/dev/null) || return 0
    if [ "${response##* }" = 409 ]; then
        fail "nothing was installed: $(printf %s "$response" | sed 's/.*"detail": *"\(.*\)".*/\1/')"
    fi
}

make_environment() {
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1; then
            "$python" -m venv --clear "$1" >/dev/null 2>&1 && return
        fi
    done
    command -v uv >/dev/null && uv venv --quiet --clear --seed --python '>=3.11' "$1" && return
    fail "the agent needs Python 3.11 or later with its venv module (python3-venv on Debian), or uv"
}

is_running() {
    grep -qF "$home/" "/proc/$(cat "$home/pid" 2>/dev/null || echo none)/cmdline" 2>/dev/null
}

# Sets `manager` to system, user or none, and `boot_note` to a sentence on what happens after a reboot.
choose_manager() {
    manager=none
    if ! has_manager system; then
        boot_note="systemd is not running here, so the agent runs in the background and will NOT start after a reboot."
        boot_note="$boot_note Have this machine run this at boot: $(quoted "$home/start")"
    elif [ "$(id -u)" = 0 ]; then
        manager=system unit=gpulse-agent.service
        unit_file=${GPULSE_SYSTEM_UNIT_DIR:-/etc/systemd/system}/$unit
        boot_note="It runs as the systemd unit $unit, which starts at boot."
    else
        choose_user_manager
    fi
    if [ "$manager" != none ] && [ -e "$unit_file" ] && ! grep -qxF "$marker" "$unit_file"; then
        fail "$unit_file was not made by this installer; upgrade that agent by hand, or remove its unit first"
    fi
}

# Without lingering, a user's units start at their login and stop at their logout.
choose_user_manager() {
    user=$(id -un)
    export XDG_RUNTIME_DIR="${XDG_RUNTIME_DIR:-/run/user/$(id -u)}"
    lingers || loginctl --no-ask-password enable-linger "$user" 2>/dev/null || true
    for _ in $(seq 10); do if lingers && ! has_manager user; then sleep 1; else break; fi; done
    if ! has_manager user; then
        boot_note="systemd runs no user manager for $user, so the agent runs in the background and will NOT start after"
        boot_note="$boot_note a reboot. Install it as root, or again after: sudo loginctl enable-linger $user"
        return
    fi
    manager=user unit=gpulse-agent-$(printf %s "$machine" | tr -c 'A-Za-z0-9._-' -).service
    unit_file=${XDG_CONFIG_HOME:-$HOME/.config}/systemd/user/$unit
    boot_note="It runs as the systemd user unit $unit, which starts at boot because lingering is on for $user."
    if ! lingers; then
        boot_note="$user may not turn lingering on, so the agent runs in the background. After a reboot the user unit"
        boot_note="$boot_note $unit runs it ONLY while $user is logged in, until you run: sudo loginctl enable-linger $user"
    fi
}

has_manager() {
    systemctl "--$1" show --property=Version 2>/dev/null | grep -q '^Version='
}

lingers() {
    loginctl show-user "$user" --property=Linger 2>/dev/null | grep -qx Linger=yes
}

control() {
    systemctl "--$manager" --quiet "$@"
}

# Quotes its argument as one shell word. The argument may be a secret, so it is passed to sed on standard input.
quoted() {
    printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")"
}

# Builds a new virtual environment beside the running agent's, so that a failed upgrade leaves that agent alone.
install() {
    venv=$(mktemp -d "$home/venv.XXXXXX")
    trap 'rm -rf "$venv"' EXIT
    make_environment "$venv"
    wheel | base64 -d >"$venv/$wheel_name"
    if grep -q '^export GPULSE_AGENT_BROKER_URL=' "$home/start.new"; then extras='[celery]'; fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$venv/$wheel_name$extras" ||
        fail "pip could not install the agent's libraries; set PIP_INDEX_URL if this machine uses a mirror"
    rm "$venv/$wheel_name"
    # The agent needs neither of these, and they would add half to its size.
    "$venv/bin/python" -m pip uninstall --quiet --yes pip setuptools >/dev/null 2>&1 || true
    printf '#!/bin/sh\nexec "${0%%/*}/venv/bin/python" -P -m gpulse "$@"\n' >"$home/gpulse"
    chmod u+x "$home/gpulse"
    stop
    trap - EXIT
    # Release 0.1.0 kept the agent's sources in `code`.
    for old in "$home/code" "$home/venv" "$home"/venv.*; do
        [ "$old" = "$venv" ] || rm -rf "$old"
    done
    ln -s "${venv##*/}" "$home/venv"
}

stop() {
    if [ "$manager" != none ] && [ -e "$unit_file" ]; then control stop "$unit" || true; fi
    if is_running; then kill "$(cat "$home/pid")" 2>/dev/null || true; fi
    for _ in $(seq 30); do if is_running; then sleep 1; else return 0; fi; done
    fail "the earlier agent, pid $(cat "$home/pid"), does not stop"
}

# Prints the start script, which holds the agent's flags and variables. It holds the token, so only this user may read it.
start_script() {
    printf '#!/bin/sh\n%s\nhome=%s\n' "$marker" "$(quoted "$home")"
    cat <<END
case \$(tr '\\0' ' ' 2>/dev/null <"/proc/\$(cat "\$home/pid" 2>/dev/null || echo none)/cmdline") in
"\$home/venv/"*" -m gpulse agent "*) exit $already_running ;;
esac
echo \$\$ >"\$home/pid"
exec >>"\$home/agent.log" 2>&1
cd $(quoted "$PWD") || cd /
END
    for name in GPULSE_TOKEN GPULSE_AGENT_BROKER_URL GPULSE_NCCL_RAS HOME PATH XDG_STATE_HOME LD_LIBRARY_PATH \
        DOCKER_HOST DOCKER_TLS_VERIFY SLURM_CONF SSL_CERT_FILE SSL_CERT_DIR \
        http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY; do
        eval "value=\${$name:-}"
        if [ -n "$value" ]; then printf 'export %s=%s\n' "$name" "$(quoted "$value")"; fi
    done
    flags=
    while [ $# -gt 0 ]; do
        # Secrets are passed in the environment, so that they are never in the agent's command line.
        case $1 in
        --ask-takeover) shift && continue ;;
        --token | --token=*) name=GPULSE_TOKEN ;;
        --broker | --broker=*) name=GPULSE_AGENT_BROKER_URL ;;
        *) flags="$flags $(quoted "$1")" && shift && continue ;;
        esac
        case $1 in
        *=*) value=${1#*=} && shift ;;
        *) if [ $# -gt 1 ]; then value=$2 && shift 2; else fail "$1 needs a value"; fi ;;
        esac
        printf 'export %s=%s\n' "$name" "$(quoted "$value")"
    done
    printf 'exec "$home/gpulse" agent%s\n' "$flags"
}

unit_text() {
    escaped_home=$(printf %s "$home" | sed 's/[\\"]/\\&/g; s/[%$]/&&/g')
    if [ "$manager" = system ]; then
        target=multi-user.target
        conditions=$(printf 'Wants=network-online.target\nAfter=network-online.target remote-fs.target %s' \
            nvidia-persistenced.service)
        priority=OOMScoreAdjust=-500
    else
        target=default.target conditions=ConditionHost=$machine priority=
    fi
    cat <<END
$marker
[Unit]
Description=gpulse agent
$conditions
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh "$escaped_home/start"
Restart=always
RestartSec=10
SuccessExitStatus=$already_running
RestartPreventExitStatus=$already_running
OOMPolicy=continue
$priority

[Install]
WantedBy=$target
END
}

start() {
    mv "$home/start.new" "$home/start"
    rm -f "$home/pid"
    : >"$home/agent.log"
    if [ "$manager" != none ]; then
        (umask 022 && mkdir -p "${unit_file%/*}" && unit_text >"$unit_file") && control daemon-reload &&
            control enable "$unit" || fail "could not install $unit_file, so the agent is not running"
    fi
    if [ "$manager" = system ] || { [ "$manager" = user ] && lingers; }; then
        control start "$unit" || fail "systemd could not start $unit; see: systemctl --$manager status $unit"
    else
        nohup /bin/sh "$home/start" >/dev/null 2>&1 &
    fi
}

report_outcome() {
    for _ in $(seq 30); do
        sleep 1
        [ -s "$home/pid" ] || continue
        if ! is_running; then
            if [ "$manager" != none ]; then control stop "$unit" && control disable "$unit" || true; fi
            fail "the agent stopped: $(tail -n 1 "$home/agent.log")"
        fi
        outcome=$(grep -m 1 -E 'Enrolled as|Waiting for an admin|Cannot enrol|stored key is used' "$home/agent.log") && break
    done
    [ -s "$home/pid" ] || fail "the agent did not start; try: sh $(quoted "$home/start")"
    outcome=${outcome:-"It runs, but has not enrolled yet"}
    say "${outcome#*agent: } (pid $(cat "$home/pid"), log $home/agent.log)"
    say "$boot_note"
    say "to check this node, run $home/gpulse doctor"
}

wheel() {
    cat <<'END-OF-WHEEL'
@WHEEL@
END-OF-WHEEL
}

{
    check_name "$@"
    say "installing the agent in $home"
    choose_manager
    mkdir -p "$home"
    start_script "$@" >"$home/start.new"
    chmod u+x "$home/start.new"
    install
    start
    report_outcome
} </dev/null
