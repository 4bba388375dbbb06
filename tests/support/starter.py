"""The project of `samerun new`, and the commands that Samerun prints there, run as a shell would read them."""

import html
import re
import subprocess

from framework.launching.scaffold import FIRST_CONFIG, write_project
from tests.support.project import Project

# Something happens once, after the step that a file names.
_EVENTS = """
    def after_step(self) -> None:
        import os, pathlib, signal

        event = pathlib.Path({root!r}, f"after {{self.num_iterations}}")
        if event.exists():
            code = event.read_text()
            event.unlink()
            exec(code)
"""
SIGTERM = "os.kill(os.getpid(), signal.SIGTERM)"


def shell_words(text):
    done = subprocess.run(["sh", "-c", rf"printf '%s\0' {text}"], capture_output=True, text=True, check=True)
    return done.stdout.split("\0")[:-1]


def commands_in(output):
    """Each is the rest of its line."""
    return re.findall(r"(?:^ *|: )(samerun [a-z]+ .*)$", output, re.MULTILINE)


def command_in(output):
    [command] = set(commands_in(output))
    return command


def flags_after(words, output):
    """The flags that a sentence gives after these words, up to its end."""
    found = re.search(rf"{re.escape(words)} (-.*?)(?:\.? *$|\. [A-Z]|, | once\b)", output, re.MULTILINE)
    assert found, output
    return shell_words(found[1])


class Starter(Project):
    def __init__(self, root):
        self.root, self._jobs = root, []
        write_project(root)
        self.config, self.trainer = root / FIRST_CONFIG, root / "trainers/spirals.py"
        self.folder = self.config.parent
        self.trainer.write_text(self.trainer.read_text() + _EVENTS.format(root=str(root)))
        self.edit(self.config, '"epochs": 20', '"epochs": 1')  # 24 steps

    def edit(self, file, old, new):
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def after(self, iteration, code):
        self.write(f"after {iteration}", code)

    def samerun(self, *words, status=0, **env):
        """Returns all that it has printed."""
        job = self.fork(*words, env=env, fork_ranks=True).ends_with(status)
        return job.out + job.err

    def train(self, *flags, **options):
        return self.samerun("run", "--config_file", FIRST_CONFIG, *flags, **options)

    def paste(self, command, **options):
        program, *words = shell_words(command)
        assert program == "samerun"
        return self.samerun(*words, **options)

    def commands_in_report(self, folder):
        self.samerun("report", folder, "--output", "page.html")
        page = (self.root / "page.html").read_text()
        return [html.unescape(found) for found in re.findall(r'class="command">[^<]*<code>(.*?)</code>', page)]
