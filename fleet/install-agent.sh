#!/bin/sh
# Installs gpulse's agent for this user, and starts it in the background with this script's arguments.
# Running it again upgrades and restarts the agent. Nothing happens until the last line has arrived.
set -eu
umask 077
machine=$(uname -n)
# By machine, since a cluster's nodes often share their home folders.
home=${XDG_DATA_HOME:-$HOME/.local/share}/gpulse-agent/$machine

fail() {
    echo "$machine: $1" >&2
    exit 2
}

make_environment() {
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1; then
            "$python" -m venv --clear "$home/venv" >/dev/null 2>&1 && return
        fi
    done
    command -v uv >/dev/null && uv venv --quiet --clear --seed --python '>=3.11' "$home/venv" && return
    fail "the agent needs Python 3.11 or later with its venv module (python3-venv on Debian), or uv"
}

is_running() {
    grep -qF "$home/venv" "/proc/$(cat "$home/pid" 2>/dev/null || echo none)/cmdline" 2>/dev/null
}

install() {
    rm -rf "$home/new"
    mkdir -p "$home/new"
    archive | base64 -d | tar -xzmf - -C "$home/new"
    [ -x "$home/venv/bin/pip" ] || make_environment
    "$home/venv/bin/python" -m pip install --quiet --disable-pip-version-check -r "$home/new/requirements.txt" ||
        fail "pip could not install the agent's libraries; set PIP_INDEX_URL if this machine uses a mirror"
    "$home/venv/bin/python" -c 'import sys, site; print(sys.argv[1], file=open(site.getsitepackages()[0] + "/gpulse.pth", "w"))' "$home/code"
    printf '#!/bin/sh\nexec "${0%%/*}/venv/bin/python" -P -m gpulse "$@"\n' >"$home/gpulse"
    chmod u+x "$home/gpulse"
    if is_running; then kill "$(cat "$home/pid")"; fi
    for _ in $(seq 30); do if is_running; then sleep 1; fi; done
    rm -rf "$home/code"
    mv "$home/new" "$home/code"
}

start() {
    nohup "$home/gpulse" agent "$@" >"$home/agent.log" 2>&1 &
    echo $! >"$home/pid"
    for _ in $(seq 30); do
        sleep 1
        is_running || fail "the agent stopped: $(tail -n 1 "$home/agent.log")"
        news=$(grep -m 1 -E 'Enrolled as|Waiting for an admin|Cannot enrol|token was refused' "$home/agent.log") && break
    done
    news=${news:-"It runs, but has not enrolled yet"}
    echo "$machine: ${news#*agent: } (pid $(cat "$home/pid"), log $home/agent.log)"
    echo "$machine: to check this node, run $home/gpulse doctor"
}

archive() {
    cat <<'END-OF-ARCHIVE'
@ARCHIVE@
END-OF-ARCHIVE
}

{
    echo "$machine: installing the agent in $home"
    install
    start "$@"
} </dev/null
