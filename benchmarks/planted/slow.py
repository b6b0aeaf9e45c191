"""The slowdowns that `benchmarks/hotspots.py` plants. Only the one named by PLANTED does anything.

Each repeats its work for a time that is set from the rest of the step, so that its share is about
the same on any machine.
"""

import copy
import json
import multiprocessing
import os
import re
import sys
import time
import zlib
from statistics import median

import numpy as np
import torch

PLANTED, SECONDS = os.environ["PLANTED"], float(os.environ["SECONDS"])
# A loader's worker runs beside the step, and so has to take longer to hold it up as much.
IN_WORKER = PLANTED == "tokenize_in_worker"
OF_THE_REST = 3 if IN_WORKER else 0.8
TEXT = "It was the best of times, it was the worst of times. " * 20

budget_s = multiprocessing.Value("d", 0.0, lock=False)
calls, cpu_s, ticks, rests = 0, 0.0, [], []


def deadline(name):
    """The moment at which this call of a planted function is to end."""
    global calls
    calls += name == PLANTED
    return time.perf_counter() + budget_s.value * (name == PLANTED)


def wait_for(file):
    print(file, os.getpid(), flush=True)
    while not os.path.exists(file):
        time.sleep(0.01)


def tick():
    """Called at the start of each step. It holds the job while py-spy starts and stops."""
    global calls, cpu_s
    if not ticks:
        wait_for("starting")
    ticks.append(time.perf_counter())
    if len(ticks) > 2:
        own_s = ticks[-1] - ticks[-2] - budget_s.value * calls
        # The job waits for a worker, so there only its CPU time shows the rest of the step.
        rests.append(time.thread_time() - cpu_s if IN_WORKER else own_s)
        budget_s.value = OF_THE_REST * median(rests[-15:]) / max(calls, 1)
    if ticks[-1] - ticks[0] > SECONDS:
        wait_for("ending")
        sys.exit()
    calls, cpu_s = 0, time.thread_time()


def build_mask(length):
    """Pure Python for a millisecond or two, between two of torch's calls."""
    until = deadline("build_mask")
    while time.perf_counter() < until:
        [[int(column <= row) for column in range(length)] for row in range(8)]


def loss_by_row(logits, targets):
    until = deadline("loss_by_row")
    while time.perf_counter() < until:
        torch.nn.functional.cross_entropy(logits[0].detach(), targets[0])


def clean_text():
    until = deadline("clean_text")
    while time.perf_counter() < until:
        re.sub(r"\W+", " ", TEXT).lower().split()


def log_weights(model):
    """Long calls that hold the GIL."""
    until = deadline("log_weights")
    while time.perf_counter() < until:
        json.dumps(next(model.parameters()).tolist())


def activation_statistics(module, inputs, output):
    until = deadline("activation_statistics")
    while time.perf_counter() < until:
        output.detach().flatten()[:2048].sort()


def class_weights(labels):
    until = deadline("class_weights")
    while time.perf_counter() < until:
        {label: labels.count(label) for label in set(labels)}


def tokenize_in_worker():
    until = deadline("tokenize_in_worker")
    while time.perf_counter() < until:
        [zlib.crc32(word.encode()) for word in TEXT.split()]


def compress_state(model):
    until = deadline("compress_state")
    while time.perf_counter() < until:
        zlib.compress(next(model.parameters()).detach().numpy().tobytes()[:32768])


def copy_for_average(model):
    until = deadline("copy_for_average")
    while time.perf_counter() < until:
        copy.deepcopy(model)


def ranking_loss(scores):
    until = deadline("ranking_loss")
    while time.perf_counter() < until:
        np.argsort(scores.detach().numpy(), axis=None)


def augment(image):
    until = deadline("augment")
    while time.perf_counter() < until:
        np.fft.fft2(image.numpy())


def post_metrics():
    """Waiting for a server."""
    time.sleep(max(deadline("post_metrics") - time.perf_counter(), 0))
