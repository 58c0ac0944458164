"""An agent that manages an agent that manages an agent. The upper two are the same docstring.

shepherd run examples/meta_meta.py:company --arg goal="..." --model M
"""

import shepherd as sp


@sp.task
async def work(goal: str) -> str:
    """Reach the goal."""


@sp.task
async def manage(subordinate: sp.Task, goal: str) -> str:
    """Have the subordinate reach the goal. Read its work. Merge it if it is good; else steer it or start again."""


@sp.task
async def company(goal: str) -> str:
    return await manage(manage.bind(subordinate=work), goal)


if __name__ == "__main__":
    from scripted import bash, demonstrate

    def script(request):
        call = sp.ScriptedModel.call
        managing = [
            call("start", task="subordinate", arguments={"goal": "Greet."}),
            call("wait", scope="fork1"),
            call("read", scope="fork1"),
            call("merge", scope="fork1"),
            "Reviewed and merged.",
        ]
        is_manager = any(tool.name == "start" for tool in request.tools)
        return (managing if is_manager else [bash("echo hello > greeting"), "Done."])[request.turn]

    demonstrate(company.bind("Greet."), script)
