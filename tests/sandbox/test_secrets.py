"""Which variables are recorded, and which are secrets."""

from pathlib import Path

import pytest
from helpers import cli, out

import shepherd as sp
from shepherd.sandbox.shell import split_secrets

ORDINARY = """
TOKENIZERS_PARALLELISM=false MAX_TOKENS=100 max_new_tokens=512 TOKEN_LIMIT=8192 TOKENIZER_PATH=/models/small
KEYBOARD_LAYOUT=us DATABASE_URL=postgres://ann@db:5432/app REMOTE=ssh://git@host:22/repo EMAIL=ann@example.com
REGISTRY=https://host:8080/@scope/name BASE_URL=http://host:8000/v1 GIT_AUTHOR_NAME=Ann
"""
SECRET = """
OPENAI_API_KEY=sk-1 APIKEY=a apiKey=a HF_TOKEN=hf_1 GITHUBTOKEN=a API_TOKENS=a,b API_TOKENS=123456 MAX_TOKEN=sk-1
BOT_TOKEN=123456 PGPASSWORD=1234 DB_PASSWD=false MAX_PASSWORD=1234 SECRETS=a GOOGLE_CREDENTIALS=a SSH_KEYS=a
TOKENIZER_API_KEY=a TOKENIZER_TOKEN=a TOKENIZER_AUTH=a MONKEY_PASS=a KEYSTORE_PIN=1234 MAX_AUTH_TOKEN=123456
DATABASE_URL=postgres://ann:hunter2@db/app REDIS_URL=redis://:hunter2@cache:6379 DB=mysql://ann:123456@db
DB=postgresql+psycopg://ann:a/b@c@db/app PIP_INDEX_URL=https://ghp_abc@host/simple OPTS=--proxy=socks5://a:b@host
DB=jdbc:postgresql://db/app?user=ann&password=hunter2 DB=Server=db;Uid=ann;Pwd=hunter2
"""


@pytest.mark.parametrize("variable", ORDINARY.split() + SECRET.split())
def test_secrets_are_told_from_settings(variable):
    env = dict([variable.split("=", 1)])
    assert split_secrets(env) == ((env, {}) if variable in ORDINARY.split() else ({}, env))


async def test_settings_outlast_a_session_and_passwords_never_reach_the_store(project, backend):
    env = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "100", "DATABASE_URL": "db://ann:hunter2@db/app"}
    show = "echo $TOKENIZERS_PARALLELISM $MAX_TOKENS ${#DATABASE_URL}"
    async with sp.open(project, branch="b", env=env) as root:
        assert await out(root, f"{show}; sleep 100 &") == "false 100 23\n"
    async with sp.open(project, branch="b") as root:
        assert await out(root, show) == "false 100 0\n"
    with sp.Store(project) as store:
        keys = store.graph.database.rows("SELECT id FROM objects")
        assert not any(b"hunter2" in store.graph.objects.get(key) for (key,) in keys)
    assert not any(b"hunter2" in file.read_bytes() for file in Path(store.path).glob("store.db*"))


async def test_a_declared_secret_is_never_recorded_whatever_its_name(project, backend):
    async with sp.open(project, branch="b", secrets={"PLAIN": "hunter2"}) as root:
        assert await out(root, "echo ${#PLAIN}") == "7\n"
    assert cli(project, "exec", "b", "--", "echo ${#PLAIN}").stdout == "0\n"
    assert cli(project, "exec", "b", "--secret", "PLAIN=hunter2", "--", "echo ${#PLAIN}").stdout == "7\n"
    with sp.Store(project) as store:
        keys = store.graph.database.rows("SELECT id FROM objects")
        assert not any(b"hunter2" in store.graph.objects.get(key) for (key,) in keys)
