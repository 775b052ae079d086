"""The keys, shapes and tied tensors that validation expects are those of the torch modules."""

from helpers.random_models import HASH_TABLE
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.factory import build_model
from charnmt_plugin.models.weight_shapes import compute_weight_shapes, get_weight_aliases

BOOLEAN_FIELDS = [name for name, value in vars(ModelConfig()).items() if isinstance(value, bool)]
SIZES = {  # All differ, so that a swapped dimension is detected.
    "encoder_embed_dim": 8,
    "decoder_embed_dim": 16,
    "encoder_ffn_embed_dim": 5,
    "decoder_ffn_embed_dim": 6,
    "char_embed_dim": 7,
    "learned_positions": 9,
    "ngram_rows": 13,
}
FAMILY_OPTIONS = [
    {},
    {"conv_filters": "3,4,10"},
    {"conv_filters": "3,4,10", "encoder_hidden_size": 11, "decoder_hidden_size": 19},
]


@given(
    st.sampled_from(FAMILY_OPTIONS),
    st.fixed_dictionaries(dict.fromkeys(BOOLEAN_FIELDS, st.booleans())),
    st.fixed_dictionaries(dict.fromkeys(["encoder_layers", "decoder_layers", "highway_layers"], st.integers(1, 3))),
    st.permutations([23, 29]),
)
def test_shapes_and_aliases_match_the_state_dict(family_options, switches, layer_counts, vocab_sizes):
    config = ModelConfig(**SIZES, **family_options, **switches, **layer_counts)
    weights = build_model(config, *vocab_sizes, hash_tables=(HASH_TABLE, HASH_TABLE)).state_dict()
    assert compute_weight_shapes(config, *vocab_sizes) == {key: weight.shape for key, weight in weights.items()}
    last_keys = {weight.data_ptr(): key for key, weight in weights.items()}
    expected_aliases = {key: last_keys[weight.data_ptr()] for key, weight in weights.items()}
    assert get_weight_aliases(config) == {alias: key for alias, key in expected_aliases.items() if alias != key}
