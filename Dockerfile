# Shepherd in a container, for macOS, Windows and CI. docs/container.md has the flags to run it with.
FROM debian:bookworm-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /tmp/shepherd/
COPY src /tmp/shepherd/src
RUN python3 -m venv /opt/shepherd \
    && /opt/shepherd/bin/pip install --no-cache-dir /tmp/shepherd \
    && ln -s /opt/shepherd/bin/shepherd /usr/local/bin/shepherd \
    && rm -rf /tmp/shepherd

# Overlays cannot be mounted on a container's own filesystem, so the home, which holds the stores and their caches,
# is a volume. Any user may write to it, so that `--user` can name the owner of the project's files.
RUN useradd --uid 1000 --home-dir /home/shepherd shepherd \
    && install -d -m 1777 /home/shepherd /project
ENV HOME=/home/shepherd
VOLUME /home/shepherd
USER shepherd
WORKDIR /project
CMD ["shepherd", "demo"]
