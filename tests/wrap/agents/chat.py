"""An interactive agent. It sends each line to the model, but for `size` and `login`."""

import getpass
import json
import os
import urllib.request

print("\x1b[?2004hWelcome.")  # It asks for bracketed paste.
messages = []
while True:
    try:
        line = input(f"{len(messages) // 2 + 1}> ")
    except KeyboardInterrupt:
        print("Interrupted.")
        continue
    except EOFError:
        break
    if line == "size":
        print("{} by {} in {}".format(*os.get_terminal_size(), os.environ["TERM"]))
    elif line == "login":
        print(len(getpass.getpass()), "letters")
    else:
        messages.append({"role": "user", "content": line})
        body = json.dumps({"model": "m", "messages": messages}).encode()
        reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
        messages.append(reply["choices"][0]["message"])
        print(messages[-1]["content"])
