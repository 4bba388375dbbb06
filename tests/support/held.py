"""A run that a test can interrupt at its leisure, and that has the same bits on any number of processes."""

from tests.support.project import TOY

BITWISE = {"train__bitwise": True, "train__micro_batch_size": 4, "train__iters": 120}


def hold_steps(project, more="", folder=None, **names):
    """Write a config whose steps crawl for as long as the file that it returns is there."""
    hold = project.write((folder or project.root) / "hold", "")
    text = f"""
import os, time
def hold(self):
    if self.num_iterations > 3 and os.path.exists({str(hold)!r}):
        time.sleep(0.4)
Toy.before_update = hold
"""
    project.write_config(TOY + text + more, **names)
    return hold
