"""Plants 12 slowdowns in nanoGPT, a Trainer job and a Lightning job, and compares with py-spy.

py-spy samples the same run from outside. `--nanogpt` is a clone of github.com/karpathy/nanoGPT.
"""

import argparse
import random
import re
import shutil
import signal
import subprocess
from array import array
from collections import Counter
from pathlib import Path

from support import BIN
from support.jobs import fresh_job

JOBS = {
    "train.py": ("build_mask", "loss_by_row", "clean_text", "log_weights"),
    "trainer.py": (
        "activation_statistics",
        "class_weights",
        "tokenize_in_worker",
        "compress_state",
    ),
    "lightning_job.py": ("copy_for_average", "ranking_loss", "augment", "post_metrics"),
}
NANOGPT_OPTIONS = """--device=cpu --compile=False --dtype=float32 --dataset=random --eval_iters=1
    --eval_interval=100000 --block_size=64 --batch_size=8 --n_layer=4 --n_head=4 --n_embd=64
    --gradient_accumulation_steps=2 --log_interval=50 --out_dir=saved"""
# Each call is put before the line that begins so.
NANOGPT_CALLS = (
    ("model.py", "x = x + self.mlp(", "slow.build_mask(x.size(1))"),
    ("model.py", "loss = F.cross_entropy(", "slow.loss_by_row(logits, targets)"),
    ("train.py", "ix = torch.randint(", "slow.clean_text()"),
    ("train.py", "t1 = time.time()", "slow.log_weights(model)"),
    ("train.py", "for micro_step in", "slow.tick()"),
    ("train.py", "ddp = int(", "del os.environ['RANK']  # Its DDP needs a GPU."),
)


def plant_in_nanogpt(clone: Path, folder: Path) -> None:
    for name in ("train.py", "model.py", "configurator.py"):
        text = (clone / name).read_text().replace("\nimport math\n", "\nimport math, slow\n")
        for _, start, call in (each for each in NANOGPT_CALLS if each[0] == name):
            text, found = re.subn(rf"(?m)^( *)(?={re.escape(start)})", rf"\1{call}\n\1", text)
            assert found == 1, f"{name} has {found} lines that begin with {start}"
        (folder / name).write_text(text)


def write_tokens(folder: Path) -> None:
    folder.mkdir(parents=True)
    for name in ("train.bin", "val.bin"):
        (folder / name).write_bytes(array("H", random.choices(range(100), k=50_000)).tobytes())
    (folder / "meta.pkl").write_bytes(b"(dVvocab_size\nI100\ns.")


def spied_share(folded: str, pid: str, planted: str) -> float:
    """Of the main thread's time. Its wait for a loader is split as the worker's busy time is."""
    seen = Counter()
    for stack, count in re.findall(r"(?m)^(.*) (\d+)$", folded):
        has_planted = f";{planted} (" in stack
        if ";_worker_loop (" in stack:
            seen["busy"] += int(count) * ("fetch (" in stack)
            seen["in worker"] += int(count) * has_planted
        elif f"thread ({pid})" in stack and ";wait_for (slow.py" not in stack:
            seen["all"] += int(count)
            seen["planted"] += int(count) * has_planted
            seen["waiting"] += int(count) * ("_try_get_data (" in stack)
    waited = seen["waiting"] * seen["in worker"] / max(seen["busy"], 1)
    return (seen["planted"] + waited) / seen["all"]


def trial(script: str, planted: str, options: argparse.Namespace) -> tuple[list[dict], float]:
    with fresh_job() as job:
        shutil.copytree(Path(__file__).with_name("planted"), job.folder, dirs_exist_ok=True)
        arguments = NANOGPT_OPTIONS.split() * (script == "train.py")
        if arguments:
            plant_in_nanogpt(options.nanogpt, job.folder)
        variables = {"PLANTED": planted, "SECONDS": options.seconds}
        agent = job.node(job.folder / script, *arguments, workers=1, **variables)
        here = agent.journal.parent
        if arguments:
            write_tokens(here / "data" / "random")
            shutil.copy(job.folder / "configurator.py", here)
        agent.wait_for("starting ")
        pid, folded = re.search(r"starting (\d+)", agent.stdout)[1], here / "folded"
        record = f"record --rate 50 --idle --threads --subprocesses --format raw --pid {pid}"
        command = [BIN / "py-spy", *record.split(), "--output", folded]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
            spy.stdout.readline()
            (here / "starting").touch()
            agent.wait_for("ending ")
            spy.send_signal(signal.SIGINT)
            spy.communicate()
        (here / "ending").touch()
        assert agent.wait() == 0, agent.stderr
        return job.report()["hotspots"], spied_share(folded.read_text(), pid, planted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="FUNCTION")
    parser.add_argument("--nanogpt", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=20, help="of training, for each")
    options, results = parser.parse_args(), []
    for script, functions in JOBS.items():
        for planted in (each for each in functions if each in (options.only or functions)):
            hotspots, spied = trial(script, planted, options)
            share = sum(each["share"] for each in hotspots if each["function"] == planted)
            results.append((hotspots[0]["function"] == planted, abs(share / spied - 1) <= 0.2))
            print(
                f"{script:17}{planted:23}ours {share:4.0%}, py-spy {spied:4.0%} "
                f"({share / spied - 1:+.0%}), first: {hotspots[0]['function']} "
                f"in {hotspots[0]['phase']}",
                flush=True,
            )
    leading, close = map(sum, zip(*results, strict=True))
    print(f"of {len(results)}, {leading} lead, and {close} are within a fifth of py-spy")


if __name__ == "__main__":
    main()
