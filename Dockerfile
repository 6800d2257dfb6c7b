# A worker image for the tasks in workers/. For your own, see docs/deployment.md.
FROM python:3.13-slim
ENV PYTHONUNBUFFERED=1

COPY pyproject.toml README.md /src/
COPY rqlimit /src/rqlimit
RUN pip install --no-cache-dir "/src[dashboard,metrics]" && useradd --uid 10001 --create-home rqlimit

WORKDIR /app
COPY workers workers
ENV RQLIMIT_TASKS=workers.examples
USER 10001
CMD ["rqlimit", "worker"]
