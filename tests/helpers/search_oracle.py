"""A trained toy model behind charnmt's decoder, and the same weights in upstream fairseq as its oracle."""

from functools import cache

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.data import data_utils
from fairseq.sequence_generator import SequenceGenerator

from charnmt_plugin.backends.cuda.support import has_triton
from charnmt_plugin.checkpoints.format import Checkpoint
from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.decoding.batch_decoder import BatchDecoder
from charnmt_plugin.search.options import SearchOptions
from charnmt_plugin.tokenization.tokenizer import EOS, PAD
from helpers.toy_task import read_text_lines

# The model's distribution has high entropy on these, so the search's rules affect the output.
OUT_OF_DISTRIBUTION_LINES = [
    "The tgier",
    "sailors help",
    "Zebras?",
    "The clever small visits rabbit the.",
    "a",
    "The the the.",
]


class ToyModel:
    def __init__(self, work_directory, precision="fp32", device="cpu", name="child"):
        checkpoint = Checkpoint.read(work_directory / name / "checkpoint_last.pt")
        self.vocabularies = checkpoint.metadata.vocabularies
        self.model = checkpoint.build_model(precision).to(device)
        self.lines = read_text_lines(work_directory / "corpus/test.en")[:6] + OUT_OF_DISTRIBUTION_LINES
        self.sources = self.vocabularies.source.encode(self.lines)

    def decode(self, sources=None, **options):
        """Decode with the model's current weights. On a GPU, assert that the CUDA graph backend runs."""
        decoder = BatchDecoder([self.model], self.vocabularies, LengthStatistics())
        if self.model.device.type == "cuda":
            if not has_triton(self.model.device):
                pytest.skip("needs Triton")
            assert decoder.backend_class.name == "cuda_graph"
        return decoder.decode(sources or self.sources, SearchOptions(**options))


@cache
def load_upstream_model(work_directory):
    """Return the `oracle` fixture's model and dictionary. Callers must not modify them."""
    directory = work_directory / "oracle"
    paths, overrides = [str(directory / "model.pt")], {"data": str(directory)}
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task(paths, overrides)
    return model.eval(), task.target_dictionary


def generate_upstream(upstream_models, dictionary, toy_model, beam, lenpen=1.0, **options):
    """Return the n-best lists of upstream fairseq's generator for `toy_model.sources`."""
    generator = SequenceGenerator(upstream_models, dictionary, beam_size=beam, len_penalty=lenpen, **options)
    generator.token_indices_to_suppress = torch.tensor(toy_model.vocabularies.target.suppressed_token_ids)
    source = data_utils.collate_tokens([torch.from_numpy(ids) for ids in toy_model.sources], PAD, left_pad=True)
    sample = {"net_input": {"src_tokens": source, "src_lengths": (source != PAD).sum(1)}}
    return generator.generate(upstream_models, sample)


@torch.no_grad()
def compute_upstream_log_probs(upstream_model, source, target, temperature=1.0):
    """Return the [len(target), vocab_size] log-probabilities under teacher forcing."""
    prev_output_tokens = torch.tensor([[EOS, *target[:-1]]])
    logits, _ = upstream_model(torch.from_numpy(source)[None].long(), torch.tensor([len(source)]), prev_output_tokens)
    return (logits[0] / temperature).log_softmax(1).double().numpy()


def compute_upstream_token_scores(upstream_model, source, target, temperature=1.0):
    """Return the log-probability of each token of `target`."""
    return compute_upstream_log_probs(upstream_model, source, target, temperature)[np.arange(len(target)), target]
