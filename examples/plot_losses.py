"""Plots the losses of two or more runs by step. Needs `pip install pandas matplotlib`.

python examples/plot_losses.py rankscope-runs/A rankscope-runs/B
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd

import rankscope

if len(sys.argv) < 2:
    sys.exit(__doc__)
for path in sys.argv[1:]:
    run = rankscope.read_run(path)
    losses = pd.DataFrame(run.metrics("loss"), columns=["step", "value"]).dropna(subset="step")
    if losses.empty:
        sys.exit(f"{run.name} has no loss by step")
    losses.groupby("step")["value"].mean().plot(label=run.name)  # The mean over its ranks.
plt.ylabel("loss")
plt.legend()
plt.savefig("losses.png")
print("wrote losses.png")
