"""Random file operations, and a command that describes the state which they leave."""

from helpers import PYTHON

NAMES = [
    "a",
    "b",
    "d",
    "d/a",
    "d/e",
    "d/e/f",
    "src",
    "src/app.py",
    "README",
    "'sp ace'",
    "$'\\xff'",
    "$TMPDIR/t",
    "~/h",
]
OPERATIONS = [
    "echo {n} > {p}",
    "echo {n} >> {p}",
    "mkdir -p {p}",
    "mkdir -p {p} && echo {n} > {p}/a",
    "rm -rf {p}",
    "rm -rf {p} && mkdir {p}",
    "rm -rf {p} && echo {n} > {p}",
    "mv -T {p} {q}",
    PYTHON + " -I -S -c 'import os, sys; os.rename(*sys.argv[1:])' {p} {q}",
    "cp -a {p} {q}",
    "ln -sfT ../src {p}",
    "ln -sfT a {p}",
    "chmod {mode} {p}",
    "touch -h -d @{n} {p}",
    "truncate -s {n} {p}",
    "sed -i s/1/2/ {p}",
    "export V{v}={n}",
    "unset V{v}",
    "cd {p}",
]
# Only the tools' view of the files counts here, not Shepherd's own.
LOOK = """{ pwd; env | grep '^V[0-9]=' | sort; (cd "$SHEPHERD_PROJECT"; set -- . $TMPDIR/t ~/h
find "$@" -type d -printf '%p %m\\n' -o -printf '%p %y %m %s %T@ %l\\n' | sort
find "$@" -type f -exec cksum {} + | sort) 2>/dev/null
} | sed "s|$SHEPHERD_PROJECT|PROJECT|g; s|$TMPDIR|TMP|g; s|$HOME|HOME|g" """


def operation(rng, backend):
    # A link to $TMPDIR or ~ holds an absolute path, which only the overlay keeps from scope to scope.
    choices = [*OPERATIONS, "ln -sfT {q} {p}"] if backend == "overlay" else OPERATIONS
    text = rng.choice(choices).format(
        n=rng.randrange(1, 5000),
        v=rng.randrange(3),
        p=rng.choice(NAMES),
        q=rng.choice(NAMES),
        mode=rng.choice(["755", "700", "711", "775"]),
    )
    return f'cd "$SHEPHERD_PROJECT"; {text}' if rng.random() < 0.8 else text
