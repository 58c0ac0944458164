"""Sends the requests in $SHEPHERD_TASK to the gateway, and prints each answer's status and text as JSON."""

import http.client
import json
import os

answers = []
for method, path, headers, body in json.loads(os.environ["SHEPHERD_TASK"]):
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    connection.request(method, path, bytes.fromhex(body), headers)
    response = connection.getresponse()
    answers.append((response.status, response.read().decode()))
print(json.dumps(answers))
