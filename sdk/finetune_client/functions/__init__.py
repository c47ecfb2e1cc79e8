"""Turns a function into a script. It is source and no pickle, because the pod's Python is not the notebook's."""

from finetune_client.functions.errors import Unportable
from finetune_client.functions.packing import pack

__all__ = ["Unportable", "pack"]
