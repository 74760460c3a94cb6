"""The command line, in a process of its own."""

import json
import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "steelyard"]


def steelyard(*arguments, status=0, stdin=b"", env=None):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=os.environ | (env or {})
    )
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr + result.stdout
    if "--json" in arguments:
        result.json = json.loads(result.stdout)
    return result
