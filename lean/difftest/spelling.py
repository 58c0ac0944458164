"""Between the model's values, which are JSON as Lean derives it, and real commands, files and events."""

import json
import re

import shepherd as sp
from shepherd import events

PATHS = ("a", "b", "d1/c", "d2/e")
LINES = 3
"""How many lines of each file can change."""
_STRIDE = 5
AGENT_PROMPT = "Work."


class Failed(Exception):
    """What a generated task or tool raises."""


def make(constructor, /, **fields):
    return {constructor: fields}


def split(value):
    """A value's constructor and its fields."""
    return (value, {}) if isinstance(value, str) else next(iter(value.items()))


def value(text):
    return make("value", text=list(text))


def words(text):
    return " ".join(map(str, text))


def numbers(text):
    return [int(word) for word in text.split()]


def file_bytes(path, text):
    """Every line names its file and place, so no diff is ambiguous and no file looks like another's rename."""
    lines = []
    for place, number in enumerate(text):
        lines += [f"{path} {place} ={number}\n", *(f"{path} {place}.{n}\n" for n in range(1, _STRIDE))]
    return "".join(lines).encode()


def file_text(data):
    return [int(number) for number in re.findall(rb"=(\d+)", data)]


def command(model):
    """Bash for a command. It ends with a comment from which the command can be read back."""
    kind, fields = split(model)
    if kind == "assign":
        name, number = fields["name"], fields["value"]
        script = (
            f'cd "$SHEPHERD_PROJECT/d{number}"; unset OLDPWD' if name == 0 else f"export V{name}={number}"
        )
    else:
        script = f'f="$SHEPHERD_PROJECT/{PATHS[fields["path"]]}"; [[ -f $f ]] || exit 1; '
        script += _file_command(kind, fields)
    return f"{script} # {json.dumps(model, sort_keys=True)}"


def _file_command(kind, fields):
    if kind == "remove":
        return 'rm "$f"'
    if kind == "print":
        return 'while read -r l; do [[ $l != *=* ]] || echo "${l#*=}"; done < "$f"'
    if kind == "setLine":
        setup = f"v={fields['value']}"
    elif fields["name"] == 0:
        setup = 'v=${PWD#"$SHEPHERD_PROJECT"}; v=${v#/d}'
    else:
        setup = f"v=$V{fields['name']}"
    line = f"{fields['path']} {fields['line']} =${{v:-0}}"
    return f'{setup}; mapfile -t l < "$f"; l[{fields["line"] * _STRIDE}]="{line}"; printf "%s\\n" "${{l[@]}}" > "$f"'


def read_command(script):
    return json.loads(script.rpartition(" # ")[2])


def read_shell(shell):
    """The model's variable 0 is the working directory."""
    variables = {int(name[1:]): int(text) for name, text in shell.env.items() if name[0] == "V"}
    return variables if shell.cwd == "." else {0: int(shell.cwd[1:]), **variables}


def intent(model):
    kind, fields = split(model)
    if kind == "shell":
        return events.ShellIntent(command(fields["command"]))
    if kind == "read":
        return events.ReadIntent(PATHS[fields["path"]])
    if kind == "write":
        return events.WriteIntent(PATHS[fields["path"]], file_bytes(fields["path"], fields["text"]))
    if kind == "tool":
        return events.ToolIntent(fields["tier"], {"argument": fields["argument"]}, fields["tier"])
    (prompt,) = fields["request"]
    return events.ModelIntent(messages=(sp.Message("user", words(prompt["prompt"]["text"])),))


def read_intent(event):
    """Any intent but a model call, which holds only the end of its request."""
    if isinstance(event, events.ShellIntent):
        return make("shell", command=read_command(event.command))
    if isinstance(event, events.ReadIntent):
        return make("read", path=PATHS.index(event.path))
    if isinstance(event, events.WriteIntent):
        return make("write", path=PATHS.index(event.path), text=file_text(event.data))
    return make("tool", tier=event.tier, argument=event.args["argument"])


def read_request(messages):
    return make("ask", request=[_read_message(message) for message in messages])


def _read_message(message):
    if message.role == "system":
        return "system"
    if message.role == "user":
        return make("prompt", text=numbers(message.content.removeprefix(AGENT_PROMPT)))
    if message.role == "assistant":
        return make("heard", outcome=read_reply(message))
    if message.is_error:
        return make("heard", outcome=read_error(message.content.partition(":")[0]))
    output, _, code = message.content.removeprefix("[no output]").partition("[exit code ")
    return make("heard", outcome=value([int(code[:-1] or 0), *numbers(output)]))


def read_reply(message):
    if not message.tool_calls:
        return value(numbers(message.content))
    return make("call", command=read_command(json.loads(message.tool_calls[0].arguments)["command"]))


ERRORS = {"Denied": "denied", "NoSuchFile": "missing", "Failed": "failed"}


def read_error(name):
    return make("error", error=ERRORS.get(name, name))


def read_outcome(event, store):
    if event.error:
        return read_error(event.error.types[0].rpartition(":")[2])
    if isinstance(event, events.ShellOutcome):
        return value([event.exit_code, *numbers(event.stdout + event.stderr)])
    if isinstance(event, events.ReadOutcome):
        return value(file_text(store.graph.objects.get_file(bytes.fromhex(event.blob), event.size)))
    if isinstance(event, events.ModelOutcome):
        return read_reply(event.message)
    return value([] if isinstance(event, events.WriteOutcome) else numbers(event.result))


def read_event(commit, store):
    """The model's event for a commit. A merge's source is compared as a parent."""
    event = commit.event
    if isinstance(event, events.TaskEnd):
        return make("finish", result=read_outcome(event, store))
    if isinstance(event, events.Outcome):
        return make("outcome", outcome=read_outcome(event, store))
    if isinstance(event, events.Intercepted):
        return make("intercept", verdicts=[_read_decision(each, store) for each in event.decisions])
    if isinstance(event, events.ModelIntent):
        return make("intent", intent=read_request(store.messages(commit)))
    if event.kind.endswith(".intent"):
        return make("intent", intent=read_intent(event))
    return {"import": "imported", "task.start": "start"}.get(event.kind, event.kind)


def _read_decision(decision, store):
    if decision.action == "rewrite":
        return make("rewrite", intent=read_intent(decision.event))
    return (
        "deny" if decision.action == "deny" else make("answer", outcome=read_outcome(decision.event, store))
    )
