"""Timing for ratios: the contenders take turns, so that a change in load hits them alike."""

import statistics
import time

import torch


def clock():
    """Seconds. On one CPU thread they are CPU time, which leaves out waiting for a busy core."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def median_seconds(contenders, repeats):
    """For a dictionary of functions, each one's median time after one call to warm up."""
    seconds = {name: [] for name in contenders}
    for turn in range(repeats + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            start = clock()
            contenders[name]()
            seconds[name].append(clock() - start)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}
