"""Failures of providers, disks and verifiers, injected at random."""

import errno
from random import Random

import shepherd as sp
from shepherd.sandbox.overlay.layers import Layers


class Faults:
    """Makes model calls, captures and verifiers fail at random, while `rate` is above 0."""

    def __init__(self, seed, monkeypatch):
        self.random, self.rate, self.met = Random(seed), 0, set()
        capture, sh = Layers.capture, sp.Scope.sh

        def full_disk(*arguments):
            if self.strikes("disk", 0.5):
                raise OSError(errno.ENOSPC, "No space left on device")
            return capture(*arguments)

        async def killing(scope, command, **options):
            if ("/tests/test.sh" in command or "runner.sh" in command) and self.strikes("verifier"):
                command = f"export KILL=1; {command}"
            return await sh(scope, command, **options)

        monkeypatch.setattr(Layers, "capture", full_disk)
        monkeypatch.setattr(sp.Scope, "sh", killing)

    def strikes(self, what, weight=1):
        if hit := self.random.random() < self.rate * weight:
            self.met.add(what)
        return hit

    def model(self, reply):
        def flaky(request):
            if self.strikes("provider"):
                raise sp.ModelError("It answered 529.")
            return reply(request)

        return sp.ScriptedModel(flaky, name="flaky")

    async def until_done(self, work):
        """Each failure has to be one of Shepherd's errors. The faults die down."""
        self.rate = 0.25
        while True:
            try:
                return await work()
            except sp.ShepherdError:
                assert self.rate > 0.001
                self.rate *= 0.8


KILLABLE = """bash -c '[ -z "$KILL" ] || kill -9 $$; [ "$(cat /app/answer)" = 42 ]'
echo $((!$?)) > /logs/verifier/reward.txt"""
