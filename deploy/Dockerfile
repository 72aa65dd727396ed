# From the repository's root: docker build --file deploy/Dockerfile --tag tokenway .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ARG EXTRAS=kubernetes,tracing,valkey
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY pipeline pipeline
COPY router router
RUN python -m venv /opt/tokenway && /opt/tokenway/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/tokenway /opt/tokenway
# Downloaded tokenizers go under /tmp, so that the rest can be read-only.
ENV PATH=/opt/tokenway/bin:$PATH HOME=/tmp
RUN useradd --uid 10001 --no-create-home tokenway
USER 10001
EXPOSE 30000 29000
ENTRYPOINT ["tokenway"]
CMD ["serve", "--host", "0.0.0.0", "--prometheus-host", "0.0.0.0"]
