"""For torchrun: the baseline, up to its first step, which prints the time."""

import time

import torch

from tools.benchmark.contenders import Entry, plain_loop
from tools.benchmark.workloads import WORKLOADS

if __name__ == "__main__":
    plain_loop(Entry(WORKLOADS["mlp"], 1, torch.device("cpu"), lambda: print(f"first step at {time.time()}\n", end="")))
    torch.distributed.barrier()  # waits for the other rank's last collective
