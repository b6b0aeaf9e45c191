"""Where a step's time goes.

Hooks on the job's thread record each transition between phases (`tracker`). The monitor's thread
splits the transitions into steps (`split`), sums them up (`pace`) and exports them (`export`).
"""
