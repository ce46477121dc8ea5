"""Follow a page of the manual as a reader would: save its files, and run its commands."""

import os
import re
import shlex
import subprocess
import sys

from lab.processes import ROOT


class Guide:
    """A page whose files have been saved in `project`. `commands` are the lines of its `sh` blocks."""

    def __init__(self, project, page, replacements=None):
        self.project = project
        self.text = (ROOT / "docs" / page).read_text()
        for old, new in (replacements or {}).items():
            assert old in self.text
            self.text = self.text.replace(old, new)
        for name, contents in re.findall(
            r"Save this as\s`([^`]+)`[^`]*?(?:`\w+`[^`]*?)*```\w+\n(.*?)```", self.text, re.S
        ):
            project.write(contents, name)
        blocks = re.findall(r"```sh\n(.*?)```", self.text, re.DOTALL)
        self.commands = "".join(blocks).replace("\\\n", "").splitlines()

    def link_checkout(self):
        """Make the project look like a clone of vbtrain."""
        for name in ("configs", "docs", "examples", "vbtrain"):
            (self.project / name).symlink_to(ROOT / name)

    def run(self, command):
        """Run one command, and return its standard output. It must succeed unless its comment says that it fails."""
        program, *arguments = shlex.split(command, comments=True)
        if program == "vbtrain":
            return self.project.vbtrain(*arguments, status=1 if command.endswith("# fails") else 0).stdout
        words = [sys.executable if program == "python" else program, *arguments]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.check_output(words, cwd=self.project.path, env=environment, text=True, timeout=200)

    def follow(self):
        """Run all the commands, and return the output of each."""
        return {command: self.run(command) for command in self.commands}
