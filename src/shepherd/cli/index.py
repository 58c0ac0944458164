"""The commands, by job. Nothing is imported here, so `shepherd --help` is quick."""

# For each command: the module of cli/ whose function `declare_COMMAND` declares its flags, and its summary.
GROUPS = {
    "start": {
        "demo": ("demo", "watch a meta-agent rescue a bad edit, and a live process fork; needs no key"),
        "doctor": ("doctor", "check that this host can run sandboxes"),
        "completion": ("completing", "print the script that completes commands, flags and branches"),
    },
    "run an agent": {
        "run": ("running", "run an agent on a new branch of the current directory"),
        "wrap": ("running", "record any agent's command, on a new branch"),
        "resume": ("running", "carry on a branch's unfinished task, or give its agent a follow-up"),
        "replay": ("running", "check a run against its record offline, or try an edit of it"),
    },
    "look": {
        "ui": ("serving", "see the trace in a browser, live, and fork from there"),
        "ls": ("reading", "list the branches"),
        "log": ("logs", "show the turns of a branch, or of all of them"),
        "show": ("reading", "show a commit, or with REF:PATH one of its files"),
        "diff": ("reading", "show a branch's changes, or those from one commit to another"),
        "bisect": ("branching", "find the first step at which a check fails"),
    },
    "work with branches": {
        "new": ("branching", "make a branch of the current directory"),
        "fork": ("forking", "make a branch at any commit"),
        "exec": ("commands", "run a command on a branch, and record it"),
        "shell": ("commands", "open a shell on a branch or at a commit"),
        "revert": ("branching", "move a branch's files, shell and agent to a commit"),
        "merge": ("branching", "merge one branch into another"),
        "sync": ("branching", "merge what has changed in the real directory into a branch"),
        "discard": ("branching", "drop a branch; its commits stay readable"),
        "apply": ("branching", "merge a branch's changes into the real directory"),
    },
    "meta-agents": {
        "supervise": ("supervising", "steer several agents to one merged, passing result"),
        "optimize": ("optimizing", "improve a workflow on data, by replaying its edits"),
        "compress": ("optimizing", "find a run that passes a check in fewer model calls"),
        "eval": ("evaluating", "score an agent on a suite of tasks, or carry on doing so"),
        "train": ("training", "train a model with Tree-GRPO or flat GRPO, or carry on doing so"),
        "mcp": ("serving", "let an MCP client be the meta-agent"),
    },
    "the store": {
        "store": ("stores", "show where the store is; list, adopt or remove stores"),
        "export": ("exporting", "write a branch's changes or history in another format"),
        "import": ("exporting", "verify a bundle, and add its branch"),
        "fsck": ("checking", "check that every commit is whole, or repair the store"),
        "gc": ("maintenance", "prune what no branch needs, and show the disk use"),
    },
}
COMMANDS = {name: entry for group in GROUPS.values() for name, entry in group.items()}
