"""Construction of a model whose weights are about to be loaded."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.factory import build_model_for_vocabularies
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import Seq2SeqModel
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

_RANDOM_INITIALIZERS = (Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)


class _SkipInitializationMode(TorchFunctionMode):
    """Skips weight initialization, so the memory is never paged in. The meta device is slower: it imports dynamo."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function in _RANDOM_INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


def build_uninitialized_model(pair: VocabularyPair, config: ModelConfig, precision: Precision) -> Seq2SeqModel:
    """Build a model whose weights are about to be overwritten. The caller's RNG state is preserved."""
    with torch.random.fork_rng(devices=[]), _SkipInitializationMode():
        return build_model_for_vocabularies(pair, config, precision)
