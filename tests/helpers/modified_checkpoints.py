"""Helpers that write a copy of a checkpoint with one entry changed."""

from argparse import Namespace

import torch

from charnmt_plugin.checkpoints.format import read_state

BIAS_KEY = "decoder.layers.0.fc1.bias"
BIAS_PATH = ("model", f"network.{BIAS_KEY}")
DELETE = object()
# fairseq passes these configs' strings to `eval`, which would create the file `evaluated`.
CTC_CONFIG = {"_name": "ctc", "wer_args": "open('evaluated', 'w').close()"}
FCONV_CONFIG = Namespace(_name="fconv", arch="fconv", encoder_layers=CTC_CONFIG["wer_args"])


def write_modified_copy(source, destination, keys, value):
    """Set the nested entry `keys` to `value`, or to `value(old_value)` if it is callable. `DELETE` removes it."""
    state = container = read_state(source)
    for key in keys[:-1]:
        container = vars(container[key]) if isinstance(container[key], Namespace) else container[key]
    if value is DELETE:
        del container[keys[-1]]
    else:
        container[keys[-1]] = value(container[keys[-1]]) if callable(value) else value
    torch.save(state, destination)
    return destination


def replace_last_element(value):
    """Return a function that copies a vector with `value` as its last element."""
    return lambda tensor: torch.cat([tensor[:-1], tensor.new_tensor([value])])
