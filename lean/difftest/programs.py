"""Real tasks, handlers, tools and a model. They are the twins of `Driver/Script.lean` and `Spec/Sample.lean`."""

import shepherd as sp
from shepherd import events

from . import spelling
from .spelling import PATHS, Failed, make, numbers, split, words


class Outside:
    """The tools and the model of one case, and what they have been asked to do."""

    def __init__(self):
        self.calls = []
        self.compensated = []
        """The result of each call whose compensation has run."""

        async def pure(argument: int) -> str:
            return self._tool("pure", argument)

        async def compensable(argument: int) -> str:
            return self._tool("compensable", argument)

        async def irreversible(argument: int) -> str:
            return self._tool("irreversible", argument)

        async def compensate(argument, result):
            self.compensated.append([numbers(result)[0], argument])

        self.tools = {
            "pure": sp.tool(tier="pure")(pure),
            "compensable": sp.tool(compensate=compensate)(compensable),
            "irreversible": sp.tool(irreversible),
        }
        self.model = sp.ScriptedModel(self._reply)

    def _tool(self, tier, argument):
        self.calls.append(make("tool", tier=tier, argument=argument))
        if argument % 7 == 6:
            raise Failed
        return words([len(self.calls) - 1, argument])

    def _reply(self, request):
        calls, messages = len(self.calls), request.messages
        self.calls.append(spelling.read_request(messages))
        if messages[0].role != "system" or len(messages) > 4 or calls % 5 == 4:
            return str(calls)
        if calls % 2 == 0:
            command = make("setLine", path=calls % 4, line=calls % 3, value=calls)
        else:
            command = make("print", path=calls % 3)
        return sp.ScriptedModel.call("bash", command=spelling.command(command))

    def use(self, fields):
        return self.tools[fields["tier"]](fields["argument"])

    async def _perform(self, intent):
        kind, fields = split(intent)
        if kind == "shell":
            done = await sp.sh(spelling.command(fields["command"]))
            return [done.exit_code, *numbers(done.stdout)]
        if kind == "read":
            return spelling.file_text(await sp.current().read(PATHS[fields["path"]]))
        if kind == "write":
            data = spelling.file_bytes(fields["path"], fields["text"])
            await sp.current().write(PATHS[fields["path"]], data)
            return []
        if kind == "ask":
            return numbers(await sp.ask(words(fields["request"][0]["prompt"]["text"])))
        return numbers(await self.use(fields))

    def task(self, script):
        if script == "agent":
            return agent

        @sp.task
        async def body() -> str:
            memory = 0
            for line in script["body"]["lines"]:
                deed, fields = split(line["deed"])
                if line["parity"] not in (None, memory % 2):
                    continue
                if deed == "fail":
                    raise Failed
                if deed == "stop":
                    break
                try:
                    text = await self._perform(
                        salt(memory, fields["intent"]) if fields["salted"] else fields["intent"]
                    )
                    memory = (3 * memory + sum(text) + 1) % 11
                except (sp.Denied, FileNotFoundError, Failed):
                    if not fields["caught"]:
                        raise
                    memory = (memory + 5) % 11
            return str(memory)

        return body


@sp.task
async def agent() -> str:
    """Work."""


def salt(memory, intent):
    kind, fields = split(intent)
    if kind == "shell" and (edit := fields["command"].get("setLine")):
        return make(kind, command={"setLine": {**edit, "value": edit["value"] + memory}})
    if kind == "write":
        return make(kind, path=fields["path"], text=[each + memory for each in fields["text"]])
    if kind == "tool":
        return make(kind, tier=fields["tier"], argument=fields["argument"] + memory)
    return make(kind, request=[make("prompt", text=[memory])]) if kind == "ask" else intent


def _kind_and_key(event, store, scope):
    if isinstance(event, events.ModelIntent):
        return "ask", len(store.messages(scope.head)) // 2
    kind, fields = split(spelling.read_intent(event))
    if kind == "shell":
        command = split(fields["command"])[1]
        return kind, command.get("path", command.get("name"))
    return (fields["tier"], fields["argument"]) if kind == "tool" else (kind, fields["path"])


def handler(rule, store):
    async def decide(intent):
        kind, key = _kind_and_key(intent, store, sp.current())
        if kind != rule["kind"] or rule["parity"] not in (None, key % 2):
            return None
        verdict, fields = split(rule["verdict"])
        if verdict == "deny":
            return sp.Deny()
        if verdict == "rewrite":
            return sp.Rewrite(spelling.intent(fields["intent"]))
        text = fields["outcome"]["value"]["text"]
        if kind == "shell":
            return sp.Answer(events.ShellOutcome(text[0], words(text[1:])))
        return sp.Answer({"read": spelling.file_bytes(0, text), "write": None}.get(kind, words(text)))

    return decide
