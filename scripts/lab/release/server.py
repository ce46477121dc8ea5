"""Runs programs in forks, under whichever vbtrain is first on the path. It knows nothing of vbtrain's modules."""

import json
import os
import runpy
import sys

import torch._dynamo  # noqa: F401  (imported once, for all forks)

for line in sys.stdin:
    folder, log, (program, *arguments) = json.loads(line)
    if not (child := os.fork()):
        os.chdir(folder)
        for descriptor, path in enumerate((f"{log}.out", f"{log}.err"), 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
        sys.argv = [program, *arguments]
        (runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
