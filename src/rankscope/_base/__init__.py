"""The lowest layer. Nothing here imports from the rest of rankscope."""
