"""Recording what trainers log and do, through their callbacks. No trainer is imported here."""

from rankscope._base import settings
from rankscope._base.interpreter import patching
from rankscope._probes.frameworks import hugging_face, lightning, ray_actors


def observe() -> None:
    if settings.is_enabled("frameworks") and patching.first_time("frameworks", "hooks"):
        patching.when_imported("transformers.trainer", hugging_face.observe)
        patching.when_imported("ray._private.worker", ray_actors.observe)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patching.when_imported(f"{package}.trainer.trainer", lightning.observe)
