FROM python:3.11-slim-bookworm AS build
RUN pip install --no-cache-dir "uv>=0.9,<1"
ENV UV_PROJECT_ENVIRONMENT=/opt/gpulse UV_PYTHON_DOWNLOADS=never UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /src
# The dependencies have a layer of their own, which a change of code leaves alone.
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --no-editable

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/gpulse --shell /usr/sbin/nologin gpulse
COPY --from=build /opt/gpulse /opt/gpulse
ENV PATH=/opt/gpulse/bin:$PATH GPULSE_DATA_DIR=/var/lib/gpulse PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/gpulse
EXPOSE 8470
ENTRYPOINT ["gpulse"]
CMD ["up", "--host", "0.0.0.0", "--no-agent"]
