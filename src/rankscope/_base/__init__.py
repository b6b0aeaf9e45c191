"""The parts that everything else stands on. Nothing here imports from the rest of rankscope."""
