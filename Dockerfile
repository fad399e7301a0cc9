# The default target is the server. `docker build --target agent .` builds the small image for GPU nodes.
FROM python:3.11-slim-bookworm AS build
RUN pip install --no-cache-dir "uv>=0.9,<1"
ENV UV_PROJECT_ENVIRONMENT=/opt/gpulse UV_PYTHON_DOWNLOADS=never UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /src
COPY pyproject.toml uv.lock ./

FROM build AS build-agent
# The agent has no lock file of its own: its libraries are pinned to the server's versions.
RUN uv export --quiet --frozen --no-dev --no-emit-project --no-hashes --output-file constraints.txt
COPY . .
RUN uv venv /opt/gpulse
RUN uv pip install --python /opt/gpulse --constraints constraints.txt "./packaging/agent[celery]"

FROM build AS build-server
# The dependencies have their own layer, so a code change does not reinstall them.
RUN uv sync --frozen --no-dev --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --no-editable

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/gpulse --shell /usr/sbin/nologin gpulse
ENV PATH=/opt/gpulse/bin:$PATH GPULSE_DATA_DIR=/var/lib/gpulse PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/gpulse
ENTRYPOINT ["gpulse"]

FROM runtime AS agent
COPY --from=build-agent /opt/gpulse /opt/gpulse
CMD ["agent"]

FROM runtime AS server
COPY --from=build-server /opt/gpulse /opt/gpulse
EXPOSE 8470
CMD ["up", "--host", "0.0.0.0", "--no-agent"]
